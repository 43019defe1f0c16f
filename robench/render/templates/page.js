// A click on a header, or Enter, sorts by that column.
const isSummary = (row) => ["(clean accuracy)", "(mean)"].includes(row.cells[0].textContent.trim());

for (const header of document.querySelectorAll("th")) {
  const table = header.closest("table");
  const text = (row) => row.cells[header.cellIndex].textContent.trim();
  const number = (row) => Number(text(row).replaceAll(",", "").match(/-?\d+(\.\d+)?/)?.[0] ?? -1e9);
  const compare = header.classList.contains("number")
    ? (a, b) => number(a) - number(b)
    : (a, b) => text(a).localeCompare(text(b), undefined, { numeric: true });

  header.tabIndex = 0;
  header.addEventListener("keydown", (event) => event.key === "Enter" && header.click());
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of table.querySelectorAll("th")) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const rows = [...table.tBodies[0].rows];
    const sorted = rows.filter((row) => !isSummary(row)).sort((a, b) => sign * compare(a, b));
    table.tBodies[0].append(...rows.map((row) => (isSummary(row) ? row : sorted.shift())));
  });
}
