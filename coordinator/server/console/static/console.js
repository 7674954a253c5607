// Every page works without this. It keeps the parts marked data-live fresh, and shows that a form is at work.
"use strict";

const liveParts = (page) => [...page.querySelectorAll("[data-live]")];
// The answer to a form is kept as it was, so its fresh parts come from the page that had the form.
const source = document.body.dataset.home || location.href;
const served = new Map(liveParts(document).map((part) => [part.id, part.innerHTML]));

function update(part, fresh) {
  part.dataset.live = fresh.dataset.live;
  const isInUse = part.querySelector("[aria-busy]") || (!getSelection().isCollapsed && getSelection().containsNode(part, true));
  if (isInUse || served.get(part.id) === fresh.innerHTML) return;
  served.set(part.id, fresh.innerHTML);

  // Whoever works by keyboard keeps their place, and what was unfolded stays so.
  const controls = () => [...part.querySelectorAll("a, button, summary")];
  const name = (control) => control.textContent + (control.href ?? "");
  const focused = controls().find((control) => control === document.activeElement);
  const unfolded = [...part.querySelectorAll("details[open] > summary")].map(name);
  part.replaceChildren(...fresh.childNodes);
  for (const control of controls()) {
    if (unfolded.includes(name(control))) control.parentElement.open = true;
    if (focused && name(control) === name(focused)) control.focus({ preventScroll: true });
  }
}

async function refresh() {
  let isReached = true;
  try {
    const answer = await fetch(source, { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(30_000) });
    if (answer.redirected) return location.reload(); // the session has ended
    isReached = answer.status < 500;
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const part of liveParts(document)) {
      const fresh = page.getElementById(part.id);
      if (fresh) update(part, fresh);
    }
  } catch {
    isReached = false;
  }
  document.getElementById("offline").hidden = isReached;
}

async function keepFresh() {
  for (;;) {
    const seconds = Math.min(...liveParts(document).map((part) => part.dataset.live));
    await new Promise((wake) => setTimeout(wake, seconds * 1000));
    if (!document.hidden) await refresh();
  }
}

if (served.size) keepFresh();

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post" || form.querySelector(".download")) return; // the page stays
  if (form.ariaBusy) return event.preventDefault();
  form.ariaBusy = "true";
  const status = form.querySelector(".busy");
  if (status) status.textContent = form.dataset.busy;
});

// The back button may bring a page back as it was left.
addEventListener("pageshow", () => {
  for (const form of document.querySelectorAll("form[aria-busy]")) {
    form.ariaBusy = null;
    form.querySelector(".busy")?.replaceChildren();
  }
});
