// Saving figures, copying tables, reading heat maps, and printing.
// A notebook may hold several reports, each with this script, so each article is taken only once.
(() => {
  function save(figure) {
    const svg = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    const plain = svg.replace(/var\(--[\w-]+, (#\w+)\)/g, "$1"); // drawing programs know no CSS variables
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([plain], { type: "image/svg+xml" }));
    link.download = `${figure.dataset.plot}.svg`;
    link.click();
  }

  async function copy(button) {
    const status = button.parentElement.querySelector("output");
    try {
      await navigator.clipboard.writeText(button.dataset.copy);
      status.textContent = "Copied.";
    } catch {
      const text = Object.assign(document.createElement("textarea"), { value: button.dataset.copy, readOnly: true, rows: 6 });
      status.replaceChildren("This browser does not let the page copy. Copy it from here.", text);
      text.select();
    }
  }

  const STEPS = new Map([["ArrowUp", [-1, 0]], ["ArrowDown", [1, 0]], ["ArrowLeft", [0, -1]], ["ArrowRight", [0, 1]]]);

  function readCells(plot) {
    const cells = JSON.parse(plot.dataset.cells), output = plot.parentElement.querySelector("output");
    const pointer = Object.assign(document.createElement("div"), { className: "pointer" });
    const area = () => plot.querySelector("[id=cells]").getBoundingClientRect();
    let at = null;

    function choose(row, column) {
      if (cells[row]?.[column] === undefined) return;
      at = [row, column];
      output.textContent = plot.title = cells[row][column] || "Nothing is measured here.";
      const { left, top, width, height } = area(), outer = plot.getBoundingClientRect();
      const [wide, high] = [width / cells[0].length, height / cells.length];
      const place = { left: left - outer.left + column * wide, top: top - outer.top + row * high, width: wide, height: high };
      for (const [side, pixels] of Object.entries(place)) pointer.style[side] = `${pixels}px`;
      plot.append(pointer);
    }

    plot.onpointermove = plot.onpointerdown = (event) => {
      const { left, top, width, height } = area();
      choose(Math.floor(((event.clientY - top) / height) * cells.length), Math.floor(((event.clientX - left) / width) * cells[0].length));
    };
    plot.addEventListener("keydown", (event) => {
      if (!STEPS.has(event.key)) return;
      event.preventDefault();
      const [down, across] = STEPS.get(event.key);
      choose(...(at ? [at[0] + down, at[1] + across] : [0, 0]));
    });
  }

  // Not every browser prints a closed part, even if the style sheet asks for it.
  function openForPrint(article) {
    let closed = [];
    addEventListener("beforeprint", () => {
      closed = [...article.querySelectorAll("details:not([open])")];
      for (const part of closed) part.open = true;
    });
    addEventListener("afterprint", () => closed.forEach((part) => (part.open = false)));
  }

  for (const article of document.querySelectorAll(".circuitkit:not([data-ready])")) {
    article.dataset.ready = "";
    for (const button of article.querySelectorAll("[data-save]")) button.onclick = () => save(button.closest("figure"));
    for (const button of article.querySelectorAll("[data-copy]")) button.onclick = () => copy(button);
    article.querySelectorAll("[data-cells]").forEach(readCells);
    openForPrint(article);
  }
})();
