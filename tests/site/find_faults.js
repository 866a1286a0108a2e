// Evaluated in a rendered page. Returns the faults of each kind, omitting kinds that have none.
() => {
  const selectAll = selector => [...document.querySelectorAll(selector)];
  const getRight = element => element.getBoundingClientRect().right;
  const pageWidth = document.documentElement.clientWidth;
  const prose = document.querySelector("main").cloneNode(true);
  prose.querySelectorAll("script, style, pre, code, .math").forEach(element => element.remove());

  const isClipped = element =>
    element !== document.body && (getComputedStyle(element).overflowX !== "visible" || isClipped(element.parentElement));
  const overlapsFormula = tag =>
    [...tag.parentElement.children].some(part => part !== tag && getRight(part) > tag.getBoundingClientRect().left + 1);

  const faults = {
    unrenderedMaths: selectAll(".math")
      .filter(math => !math.querySelector(".katex") || math.querySelector(".katex-error, [mathcolor]"))
      .map(math => math.textContent),
    unrenderedMarkup: prose.textContent.match(/.{0,30}(\$|\\[a-z]{2}|\{#|\{\{<|@eq-|\]\(|#\|).{0,30}/g) ?? [],
    missingImages: selectAll("img").filter(image => !image.naturalWidth).map(image => image.src.slice(0, 100)),
    horizontalScroll: document.documentElement.scrollWidth > pageWidth ? [document.documentElement.scrollWidth] : [],
    overflowingElements: selectAll("main *")
      .filter(element => getRight(element) > pageWidth + 1 && !isClipped(element.parentElement))
      .slice(0, 3)
      .map(element => `${element.tagName}: ${element.textContent.slice(0, 80)}`),
    overprintedEquationNumbers: selectAll(".katex-html > .katex-tag").filter(overlapsFormula).map(tag => tag.textContent),
    wrappedCode: selectAll("pre.sourceCode > code")
      .filter(code => getComputedStyle(code).whiteSpace !== "pre")
      .map(code => code.textContent.slice(0, 80)),
  };
  return Object.fromEntries(Object.entries(faults).filter(([, found]) => found.length));
}
