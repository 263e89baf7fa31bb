// What both views are made of. Every string becomes a text node, so nothing from a user or from Ray can be markup.

export function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

/** Leaves the page alone where nothing has changed, so that selection, focus and scrolling stay. */
export function show(id, ...children) {
  const place = document.getElementById(id);
  const fresh = [...el("div", {}, ...children).childNodes];
  fresh.forEach((node, index) => {
    const old = place.childNodes[index];
    if (!old) place.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (place.childNodes.length > fresh.length) place.lastChild.remove();
}

export const muted = (text) => el("span", { class: "muted" }, text);

export function table(heads, rows, ifEmpty) {
  if (rows.length === 0) return el("p", { class: "muted" }, ifEmpty);
  const cell = (content) => (content?.tagName === "TH" ? content : el("td", {}, content));
  const head = el("tr", {}, heads.map((name) => el("th", { scope: "col" }, name)));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell)))));
}

const TONES = {
  good: ["Healthy", "Serving", "Idle", "Ready", "Good", "RUNNING"],
  bad: ["Unhealthy", "Failing", "Lost", "Unreachable", "Silent", "Failed", "DEPLOY_FAILED", "UNHEALTHY"],
  muted: ["Superseded"],
};
// Each tone has a shape of its own, for those who cannot tell the colours apart.
const SHAPES = { good: "●", warn: "▲", bad: "✖", muted: "○" };

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "warn";

export function mark(word, tone = toneOf(word)) {
  return el("span", { class: `mark ${tone}` }, el("span", { "aria-hidden": "true" }, `${SHAPES[tone]} `), word);
}

export const keyOf = ({ namespace, name }) => `${namespace}/${name}`;
export const linkTo = (service) => el("a", { href: `#/${keyOf(service.metadata)}` }, keyOf(service.metadata));
export const phaseOf = (service) => (service.metadata.deletionTimestamp ? "Deleting" : service.status.phase);
export const conditionOf = (service, type) => service.status.conditions.find((condition) => condition.type === type);

export const isProtected = (service) => conditionOf(service, "Protected")?.status === "True";
export const isUnprotected = (service) => !service.metadata.deletionTimestamp && !isProtected(service);

export function time(timestamp) {
  if (!timestamp) return "";
  const date = new Date(timestamp);
  const clock = date.toLocaleTimeString([], { hourCycle: "h23" });
  const isToday = date.toDateString() === new Date().toDateString();
  return el("time", { datetime: timestamp }, isToday ? clock : `${date.toLocaleDateString()} ${clock}`);
}
