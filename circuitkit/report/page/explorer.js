// Lets a reader explore each circuit. explorer.py has laid out every view, and written the element's data-circuit.
// Names are users' text, so they are only ever set as textContent.
(() => {
  function add(tag, parent, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
  }

  function explore(root) {
    root.dataset.ready = "";
    const circuit = JSON.parse(root.dataset.circuit), facts = new Map(circuit.facts);
    const form = root.querySelector("form"), view = root.querySelector(".view"), panel = root.querySelector("aside");
    const boxes = () => [...view.querySelectorAll(".node")];
    const membersOf = (box) => JSON.parse(box.dataset.members);
    let chosen = null; // a node's name, which outlives a change of view

    function link(parent, text, node) {
      add("button", parent, text).onclick = () => (choose(node), panel.querySelector("h3").focus());
    }

    function listEdges(heading, edges, otherEnd) {
      if (!edges.length) return;
      add("h4", panel, `${heading} (${edges.length})`);
      const list = add("ul", panel);
      for (const edge of edges) {
        const item = add("li", list);
        link(item, edge[2], edge[otherEnd]);
        add("span", item, edge[3]);
      }
    }

    function describe(box) {
      const nodes = box ? membersOf(box) : [chosen], own = new Set(nodes);
      add("h3", panel, box?.dataset.node ?? chosen).tabIndex = -1;
      if (!box) add("p", panel, "None of the edges that are drawn touches this node.");
      for (const node of nodes) {
        for (const fact of facts.get(node)) add("p", panel, nodes.length > 1 ? `${node}: ${fact}` : fact);
      }
      if (circuit.note) add("p", panel, circuit.note);
      listEdges("Inputs", circuit.edges.filter(([from, to]) => own.has(to) && !own.has(from)), 0);
      listEdges("Outputs", circuit.edges.filter(([from, to]) => own.has(from) && !own.has(to)), 1);
      listEdges("Inside this box", circuit.edges.filter(([from, to]) => own.has(from) && own.has(to)), 0);
      const pattern = root.closest("section").querySelector(`[data-plot$="-attention-${CSS.escape(chosen)}"] svg`);
      if (pattern && nodes.length === 1) Object.assign(add("div", panel), { className: "plot" }).append(pattern.cloneNode(true));
    }

    function choose(node) {
      chosen = node;
      const box = boxes().find((one) => membersOf(one).includes(node)), number = box?.dataset.box;
      for (const one of boxes()) {
        one.setAttribute("aria-pressed", one === box);
        one.classList.remove("found");
      }
      for (const edge of view.querySelectorAll(".edge")) {
        edge.classList.toggle("faint", Boolean(box) && edge.dataset.from !== number && edge.dataset.to !== number);
      }
      panel.replaceChildren();
      if (node === null) add("p", panel, "Choose a box to see what it does, and all of its inputs and outputs.");
      else describe(box);
      return box;
    }

    function search() {
      const text = form.elements.find.value.trim().toLowerCase();
      const names = text ? [...facts.keys()].filter((name) => name.includes(text)) : [];
      const box = choose(names.includes(text) ? text : names.length === 1 ? names[0] : null);
      if (box) view.querySelector(".canvas").scrollLeft += box.getBoundingClientRect().left - view.getBoundingClientRect().left - view.clientWidth / 2;
      if (!text || (chosen !== null && names.length === 1)) return;
      if (chosen === null) panel.replaceChildren();
      add("p", panel, names.length ? "These nodes match:" : "No node of this circuit has that in its name.");
      const list = add("ul", panel);
      for (const name of names) link(add("li", list), name, name);
      for (const one of boxes()) one.classList.toggle("found", chosen === null && membersOf(one).some((name) => names.includes(name)));
    }

    function show() {
      const { fold, edges } = form.elements;
      view.replaceChildren(root.querySelector(`template[data-fold="${fold.value}"][data-edges="${edges.value}"]`).content.cloneNode(true));
      choose(chosen);
      fit();
    }

    function fit() {
      view.classList.toggle("fitted", form.elements.fit.checked);
      const canvas = view.querySelector(".canvas");
      root.querySelector("[data-overflow]").hidden = canvas.scrollWidth <= canvas.clientWidth + 1;
    }

    const toggle = (box) => choose(box.getAttribute("aria-pressed") === "true" ? null : membersOf(box)[0]);
    view.addEventListener("click", (event) => event.target.closest(".node") && toggle(event.target.closest(".node")));
    view.addEventListener("keydown", (event) => {
      if (event.key === "Escape") choose(null);
      if (!["Enter", " "].includes(event.key) || !event.target.matches(".node")) return;
      event.preventDefault();
      toggle(event.target);
    });
    form.elements.find.oninput = search;
    form.elements.edges.onchange = form.elements.fold.onchange = show;
    form.elements.fit.onchange = fit;
    new ResizeObserver(() => requestAnimationFrame(fit)).observe(form);
    form.onsubmit = (event) => event.preventDefault();
    form.onreset = () => {
      chosen = null;
      setTimeout(show); // the fields have their first values only after this event
    };
    show();
  }

  document.querySelectorAll(".circuitkit .explorer:not([data-ready])").forEach(explore);
})();
