// A table that fits scrolls with the page, so that its headings can stick to the window.
for (const box of all(".scroll")) {
  const fit = () => box.classList.toggle("fits", box.firstElementChild.offsetWidth <= box.offsetWidth);
  const observer = new ResizeObserver(() => requestAnimationFrame(fit));
  for (const each of [box, box.firstElementChild]) observer.observe(each);
}
