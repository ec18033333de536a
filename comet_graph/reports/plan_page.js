const table = document.getElementById("edges");
const headings = [...table.tHead.rows[0].cells];
const collator = new Intl.Collator(undefined, { numeric: true });

function compare(a, b) {
  return "order" in a.dataset ? a.dataset.order - b.dataset.order : collator.compare(a.textContent, b.textContent);
}

headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const descending = heading.getAttribute("aria-sort") === "ascending";
  headings.forEach(other => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const body = table.tBodies[0];
  const rows = [...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column]) * (descending ? -1 : 1));
  body.replaceChildren();
  rows.forEach(row => body.append(row));
}));
