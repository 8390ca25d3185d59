// Lists what overflows or overlaps in each frame of the page, for browser.rs.
addEventListener("load", () => {
  const faults = [];
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument;
    const report = (fault) => faults.push(`${frame.name}: ${fault}`);
    page.querySelectorAll("details").forEach((details) => (details.open = true));
    if (page.documentElement.scrollWidth > frame.clientWidth) report("scrolls sideways");

    // The full table may scroll within its own box.
    const texts = [];
    const walker = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      const range = page.createRange();
      range.selectNode(node);
      const isShown = node.data.trim() && !node.parentElement.closest(".full");
      for (const box of isShown ? range.getClientRects() : []) texts.push({ box, node });
    }
    if (texts.length < 10) report("is empty");
    const dots = [...page.querySelectorAll("circle")].map((dot) => dot.getBoundingClientRect());
    const image = page.querySelector("body > svg")?.getBoundingClientRect();
    const bounds = image ?? { left: 0, right: frame.clientWidth, top: 0, bottom: Infinity };
    const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    texts.forEach(({ box, node }, index) => {
      if (box.left < bounds.left || box.right > bounds.right || box.top < bounds.top || box.bottom > bounds.bottom) {
        report(`${node.data} is cut off`);
      }
      if (box.height < 11) report(`${node.data} is too small`);
      if (dots.some((dot) => meet(box, dot))) report(`${node.data} covers a point`);
      for (const other of texts.slice(index + 1)) {
        if (other.node !== node && meet(box, other.box)) report(`${node.data} overlaps ${other.node.data}`);
      }
    });
  }
  document.body.appendChild(document.createElement("output")).textContent = faults.join("\n");
});
