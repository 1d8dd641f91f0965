// Keeps a page's live part fresh, but never from under someone who is typing, ticking or selecting in it.
const PAUSE = 2000;
const FOCUSABLE = "a, button, input, select, summary, [tabindex]";
let shown = document.querySelector("#live")?.innerHTML;

function isInUse(live) {
  const isTyping = live.contains(document.activeElement) && document.activeElement.matches("input, select");
  return isTyping || live.querySelector("input:checked") || !getSelection().isCollapsed;
}

async function refresh() {
  const live = document.querySelector("#live[data-live]");
  if (!live) return;
  try {
    if (!document.hidden && !isInUse(live)) {
      const response = await fetch(location.href);
      if (response.redirected) return location.reload();
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("#live");
      if (fresh && fresh.innerHTML !== shown && !isInUse(live)) {
        const focused = [...live.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
        const scrolled = [...live.querySelectorAll(".scroll")].map((part) => part.scrollLeft);
        shown = fresh.innerHTML;
        live.replaceWith(fresh);
        fresh.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
        fresh.querySelectorAll(".scroll").forEach((part, index) => (part.scrollLeft = scrolled[index] ?? 0));
      }
    }
  } catch {
    // The server may be restarting.
  }
  setTimeout(refresh, PAUSE);
}

setTimeout(refresh, PAUSE);
