"use strict";
// Each page hands its own path on in its links, so the way back is right wherever the folders were moved.
const one = (selector) => document.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

{
  const given = new URLSearchParams(location.search);
  const trail = {};
  for (const link of all("[data-back]")) {
    const page = link.dataset.back;
    const path = given.get(page) ?? "";
    const address = new URL(location.pathname, location.href);
    address.pathname = path; // only a path, so a link from elsewhere cannot lead off this host
    if (path.endsWith(`/${page}.html`)) {
      if (trail.index) address.searchParams.set("index", trail.index);
      link.href = address;
      link.hidden = false;
      trail[page] = path;
    }
  }
  trail[document.body.dataset.page] = location.pathname;
  for (const link of all("a[data-onward]")) {
    const address = new URL(link.href);
    for (const [page, path] of Object.entries(trail)) address.searchParams.set(page, path);
    link.href = address;
  }
}
