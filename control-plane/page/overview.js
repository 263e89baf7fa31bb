// The whole fleet. Only one page of services is in the document at a time, those in trouble first.

import { conditionOf, el, isProtected, isUnprotected, keyOf, linkTo, mark, muted, phaseOf, show, table, toneOf } from "./parts.js";

const PAGE_SIZE = 25;
const MOST_LISTED = 12;
// A small fleet shows every member, and a large one only those that the page's services use.
const ALL_COLUMNS_UP_TO = 8;
const URGENCY = ["Unhealthy", "Degraded", "Updating", "Deleting", "Healthy"];

export function showOverview({ services, members, summary, page }) {
  const rank = (service) => URGENCY.indexOf(phaseOf(service)) * 2 + (isUnprotected(service) ? 0 : 1);
  const all = [...services].sort(([a, one], [b, other]) => rank(one) - rank(other) || (a < b ? -1 : 1)).map(([, it]) => it);
  showSummary(all, members, summary);
  showUnprotected(all.filter(isUnprotected));
  showMembers(members);
  return showGrid(all, members, page);
}

function showSummary(services, members, summary) {
  const tile = (name, figure, note) => el("div", { class: "card" }, muted(name), el("strong", {}, figure), note);
  const unless = (count, all, trouble, calm) =>
    count > 0 ? mark(`${count} ${trouble}`, "warn") : all.length > 0 ? mark(calm, "good") : muted("None yet");
  const unhealthy = services.filter((service) => phaseOf(service) !== "Healthy").length;
  const unprotected = services.filter(isUnprotected).length;
  const silent = members.filter((member) => member.state !== "Ready").length;
  show(
    "summary",
    tile("Services", services.length, unless(unhealthy, services, "not healthy", "All healthy")),
    tile("Protected", services.filter(isProtected).length, unless(unprotected, services, "unprotected", "All protected")),
    tile("Members", members.length, summary.frozen ? mark("The fleet is frozen") : unless(silent, members, "not heard", "All ready")),
    tile("Gateway replicas", summary.gatewayReplicas, summary.gatewayReplicas > 0 ? mark("Linked", "good") : mark("None is heard", "bad")),
    tile("Free GPUs", summary.freeGpus, muted(`In ready members. Standbys hold ${summary.standbyGpus}`)),
  );
}

function copyCell(copy) {
  if (!copy) return muted("–");
  return el(
    "div",
    { class: `copy ${copy.role} ${toneOf(copy.health)}`, "data-member": copy.member },
    el("div", {}, mark(copy.health)),
    el("div", { class: "small" }, el("span", {}, copy.role), el("span", {}, copy.weight > 0 ? `${copy.weight}% of traffic` : "no traffic")),
  );
}

/** Returns the page that it shows. */
function showGrid(all, members, wantedPage) {
  const words = document.getElementById("filter").value.toLowerCase().split(" ");
  const textOf = (it) => [keyOf(it.metadata), phaseOf(it), ...it.status.copies.map((copy) => copy.member)].join(" ").toLowerCase();
  const matching = all.filter((service) => words.every((word) => textOf(service).includes(word)));
  const page = Math.max(0, Math.min(wantedPage, Math.ceil(matching.length / PAGE_SIZE) - 1));
  const shown = matching.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);

  const used = shown.flatMap((service) => service.status.copies.map((copy) => copy.member));
  const columns = [...new Set([...used, ...(members.length <= ALL_COLUMNS_UP_TO ? members.map((it) => it.name) : [])])].sort();
  const rows = shown.map((service) => [
    el("th", { scope: "row" }, linkTo(service)),
    mark(phaseOf(service)),
    isUnprotected(service) ? mark("No") : isProtected(service) ? mark("Yes", "good") : muted("–"),
    ...columns.map((name) => copyCell(service.status.copies.find((copy) => copy.member === name))),
  ]);
  const ifEmpty = all.length > 0 ? "No service matches." : "There is no service yet. Add one with rayfleet apply -f FILE.";
  show("grid", table(["Service", "Phase", "Protected", ...columns], rows, ifEmpty));

  const [first, last] = [page * PAGE_SIZE + 1, page * PAGE_SIZE + shown.length];
  const turn = (label, step, isOff) => el("button", { "data-step": step, ...(isOff && { disabled: "" }) }, label);
  const pager = [`${first}–${last} of ${matching.length}`, turn("Previous", -1, page === 0), turn("Next", 1, last === matching.length)];
  show("pager", matching.length > PAGE_SIZE && pager);
  return page;
}

const andMore = (all) => all.length > MOST_LISTED && el("p", { class: "muted" }, `And ${all.length - MOST_LISTED} more.`);

function showUnprotected(services) {
  const rows = services.slice(0, MOST_LISTED).map((service) => {
    const { reason, message } = conditionOf(service, "Protected") ?? service.status.conditions[0];
    return [linkTo(service), [el("strong", { class: "small" }, reason), message]];
  });
  show("unprotected", table(["Service", "Why"], rows, "Every service would survive the loss of any one member."), andMore(services));
}

function showMembers(members) {
  const USES = { MEMBER_USE_CORDONED: " cordoned", MEMBER_USE_DRAINING: " draining" };
  const rows = members
    .toSorted((a, b) => (a.state === "Ready") - (b.state === "Ready"))
    .map((member) => [
      el("th", { scope: "row" }, member.name),
      [mark(member.state), muted(USES[member.use] ?? "")],
      member.labels["topology.kubernetes.io/region"] ?? muted("–"),
      member.copies,
      Object.keys(member.free).length > 0 && member.state === "Ready" ? member.freeGpus : muted("unknown"),
    ]);
  show("members", table(["Member", "State", "Region", "Copies", "Free GPUs"], rows, "No member has joined yet."));
}
