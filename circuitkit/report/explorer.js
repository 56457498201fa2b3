// Draws each circuit of the page from its element's data-circuit, which explorer.py writes.
// Names and tokens are users' text, so they are only ever set as textContent.
(() => {
  const WIDTH = 920, LINE = 38, BOXES_A_LINE = 11, LISTED_EDGES = 12;

  function shape(tag, attributes, parent, text) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    if (text !== undefined) element.textContent = text;
    return parent.appendChild(element);
  }

  function block(tag, parent, text = "") {
    const element = document.createElement(tag);
    element.textContent = text;
    return parent.appendChild(element);
  }

  const strength = (edge) => Math.abs(edge.score ?? 0);
  const signed = (score) => (score > 0 ? "+" : "") + Number(score.toPrecision(2));

  // Each node's box: its own, or that of the largest folded group that has it.
  function boxesOf(circuit, folded) {
    const boxOf = new Map();
    const groups = circuit.groups.filter(([name]) => folded.has(name)).sort((a, b) => b[1].length - a[1].length);
    for (const [name, members] of groups) {
      const nodes = circuit.nodes.filter((node) => members.includes(node.name) && !boxOf.has(node.name));
      if (!nodes.length) continue;
      const { row, column } = nodes[Math.floor(nodes.length / 2)];
      const box = { name, text: `${name} (${nodes.length})`, row, column, nodes };
      for (const node of nodes) boxOf.set(node.name, box);
    }
    for (const node of circuit.nodes) {
      const text = node.name + (node.at.length ? `@${node.at.join(",")}` : "");
      if (!boxOf.has(node.name)) boxOf.set(node.name, { ...node, text, nodes: [node] });
    }
    return boxOf;
  }

  // Gives each box its place, the logits on top, and returns the height.
  function place(boxes) {
    const lines = [];
    for (const box of boxes.sort((a, b) => b.row - a.row || a.column - b.column)) {
      box.width = Math.min(WIDTH - 20, 14 + 7.2 * box.text.length);
      const line = lines.at(-1);
      const fits = line && line.length < BOXES_A_LINE && line.reduce((sum, one) => sum + one.width + 10, box.width) < WIDTH;
      if (fits && line[0].row === box.row) line.push(box);
      else lines.push([box]);
    }
    lines.forEach((line, number) => {
      const gap = (WIDTH - line.reduce((sum, box) => sum + box.width, 0)) / (line.length + 1);
      let left = line.length < 3 ? gap * ((number % 3) - 1) * 0.5 : 0; // so that edges do not all lie on one line
      for (const box of line) {
        [box.x, box.y] = [left + gap + box.width / 2, (number + 0.5) * LINE];
        left += gap + box.width;
      }
    });
    return lines.length * LINE;
  }

  // Edges between the same two boxes are drawn as one, with the sum of their scores.
  function bundlesOf(edges, boxOf) {
    const bundles = new Map();
    for (const edge of edges) {
      const [from, to] = [boxOf.get(edge.source), boxOf.get(edge.target)];
      if (!from || !to || from === to) continue;
      const key = `${from.text} ${to.text}`;
      const bundle = bundles.get(key) ?? { from, to, score: null, names: [] };
      if (edge.score !== null) bundle.score += edge.score;
      bundle.names.push(edge.name);
      bundles.set(key, bundle);
    }
    return [...bundles.values()];
  }

  function drawPattern(pattern, tokens, parent) {
    const cell = 15, margin = 90, size = margin + cell * tokens.length;
    const svg = shape("svg", { class: "pattern", viewBox: `0 0 ${size} ${size}`, "font-size": 10 }, parent);
    tokens.forEach((token, query) => {
      const middle = margin + (query + 0.75) * cell;
      shape("text", { x: margin - 4, y: middle, "text-anchor": "end" }, svg, token.slice(0, 14));
      shape("text", { transform: `translate(${middle} ${margin - 4}) rotate(-90)` }, svg, token.slice(0, 14));
      pattern[query].slice(0, query + 1).forEach((weight, key) => {
        const at = { x: margin + key * cell, y: margin + query * cell, width: cell, height: cell };
        shape("title", {}, shape("rect", { ...at, "fill-opacity": weight, stroke: "#eef0f3" }, svg), weight);
      });
    });
  }

  function describe(circuit, box, panel) {
    panel.replaceChildren();
    if (!box) return block("p", panel, "Click a box for its edges, knockout and attention.");
    block("b", panel, box.text);
    for (const node of box.nodes) {
      for (const fact of node.facts) block("p", panel, box.nodes.length > 1 ? `${node.name}: ${fact}.` : `${fact}.`);
    }
    const names = new Set(box.nodes.map((node) => node.name));
    const own = circuit.edges.filter((edge) => names.has(edge.source) !== names.has(edge.target));
    const listed = own.slice(0, LISTED_EDGES).map((edge) => edge.name + (edge.score === null ? "" : ` ${signed(edge.score)}`));
    if (circuit.isOfNodes) block("p", panel, "It has an edge from every earlier node of the circuit, and to every later one.");
    if (own.length) {
      const more = own.length > LISTED_EDGES ? `, and ${own.length - LISTED_EDGES} more` : "";
      block("p", panel, `${circuit.isOfNodes ? "Measured edges" : "Edges"}: ${listed.join(", ")}${more}.`);
    }
    if (box.pattern) drawPattern(box.pattern, circuit.tokens, panel);
  }

  function explore(root) {
    const circuit = JSON.parse(root.dataset.circuit);
    const folded = new Set(), controls = block("div", root);
    let chosen = null;
    const sliding = block("label", controls, "Weakest edge shown "), slider = block("input", sliding);
    Object.assign(slider, { type: "range", min: 0, max: circuit.edges.length, value: circuit.firstShown, oninput: draw });
    const caption = block("output", sliding);
    sliding.hidden = !circuit.edges.length;
    const folding = block("p", controls, circuit.groups.length ? "Fold: " : "");
    for (const [name] of circuit.groups) {
      const option = block("label", folding), tick = block("input", option);
      tick.type = "checkbox";
      tick.onchange = () => (tick.checked ? folded.add(name) : folded.delete(name), draw());
      option.append(name);
    }
    const svg = shape("svg", { class: "circuit", "font-size": 12, "text-anchor": "middle" }, root);
    const panel = block("aside", root);

    function drawEdge(bundle, largest) {
      const { from, to, score } = bundle, weight = Math.sqrt(strength(bundle) / largest);
      const bend = (from.y - to.y) / 2, colour = circuit.colours[score === null ? "unscored" : score < 0 ? "hurts" : "helps"];
      const isFaint = chosen !== null && from.text !== chosen && to.text !== chosen;
      const path = shape("path", {
        class: "edge", fill: "none", stroke: colour, "stroke-width": 0.8 + 4 * weight, opacity: isFaint ? 0.08 : 0.4 + 0.5 * weight,
        d: `M${from.x} ${from.y - 11}C${from.x} ${from.y - bend} ${to.x} ${to.y + bend} ${to.x} ${to.y + 11}`,
      }, svg);
      shape("title", {}, path, bundle.names.join(", ") + (score === null ? "" : `: ${signed(score)}`));
    }

    function drawBox(box) {
      const isChosen = box.text === chosen;
      const group = shape("g", { class: "node", role: "button", tabindex: 0, "data-node": box.name }, svg);
      shape("rect", {
        x: box.x - box.width / 2, y: box.y - 11, width: box.width, height: 22, rx: 5, fill: isChosen ? "#e6e9ed" : "#fff",
        stroke: box.background ? "#c5cad2" : "#1c2430", "stroke-width": isChosen || box.nodes.length > 1 ? 2 : 1,
      }, group);
      shape("text", { x: box.x, y: box.y + 4, fill: box.background ? "#66707d" : "#1c2430" }, group, box.text);
      group.onclick = () => ((chosen = isChosen ? null : box.text), draw());
      group.onkeydown = (event) => event.key === "Enter" && group.onclick();
    }

    function draw() {
      const boxOf = boxesOf(circuit, folded), boxes = [...new Set(boxOf.values())];
      const box = boxes.find((one) => one.text === chosen), count = Number(slider.value);
      if (!box) chosen = null;
      const touches = (edge) => box && [edge.source, edge.target].some((name) => boxOf.get(name) === box);
      const bundles = bundlesOf(circuit.edges.filter((edge, rank) => rank < count || touches(edge)), boxOf);
      const weakest = circuit.edges[count - 1]?.score;
      caption.textContent = ` ${count} of ${circuit.nEdges}` + (weakest == null ? "" : `, down to ${Math.abs(signed(weakest))}`);
      svg.replaceChildren();
      svg.setAttribute("viewBox", `0 0 ${WIDTH} ${place(boxes)}`);
      const largest = Math.max(...bundles.map(strength)) || 1;
      for (const bundle of bundles.reverse()) drawEdge(bundle, largest);
      boxes.forEach(drawBox);
      describe(circuit, box, panel);
    }
    draw();
  }

  for (const root of document.querySelectorAll(".circuitkit .explorer:empty")) explore(root);
})();
