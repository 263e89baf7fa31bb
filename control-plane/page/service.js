// One service: its copies, conditions, revisions and timeline.

import { el, mark, muted, phaseOf, show, table, time } from "./parts.js";

const section = (name, content) => el("section", { class: "card" }, el("h2", {}, name), el("div", { class: "scroll" }, content));
const quoted = (text) => text && el("pre", {}, text);

function copyRow(copy) {
  const unmet = copy.conditions.find((it) => ["Applied", "AddressAccepted", "Settled"].includes(it.type) && it.status !== "True");
  const isHeard = !["Lost", "ManagementFault", "Unknown", "Held"].includes(copy.health);
  const applications = Object.entries(copy.applications).map(([name, { status, message, deployments }]) => {
    const messages = [message, ...Object.values(deployments).map((deployment) => deployment.message)].filter(Boolean);
    return el("div", {}, `${name} `, isHeard ? mark(status) : mark(`was ${status}`, "muted"), quoted(messages.join("\n")));
  });
  return [
    el("th", { scope: "row" }, copy.member),
    [copy.role, el("span", { class: "small muted" }, copy.reason)],
    mark(copy.health),
    copy.revision,
    `${copy.capacityPercent}%`,
    `${copy.weight}%`,
    [...applications, quoted(unmet?.message)],
  ];
}

function conditionRow({ type, status, reason, message, lastTransitionTime }) {
  // Progressing is the one that is false at rest.
  const [ifTrue, ifFalse] = type === "Progressing" ? ["warn", reason === "UpToDate" ? "muted" : "bad"] : ["good", "bad"];
  const tone = status === "True" ? ifTrue : ifFalse;
  return [el("th", { scope: "row" }, type), mark(status, tone), time(lastTransitionTime), [el("strong", { class: "small" }, reason), message]];
}

const revisionRow = (it) => [it.revision, mark(it.state), time(it.createTime), [it.members.join(", "), quoted(it.message)]];

const eventRow = (it) => [
  time(it.time),
  it.member,
  el("strong", {}, it.reason),
  [it.message, el("span", { class: "small muted" }, it.actor ? `by ${it.actor}` : it.evidence)],
];

export function showService(key, service, { revisions = [], events = [] }) {
  const back = el("a", { href: "#" }, "← All services");
  if (!service) return show("service", el("div", { class: "heading" }, back), el("p", {}, `There is no service ${key}.`));
  const { status, metadata } = service;
  const copyHeads = ["Member", "Role", "Health", "Revision", "Capacity", "Traffic", "Applications"];
  show(
    "service",
    el("div", { class: "heading" }, back, el("h1", {}, key), mark(phaseOf(service)), muted(`Source: ${metadata.source}`)),
    section("Copies", table(copyHeads, status.copies.map(copyRow), "It has no copy.")),
    el(
      "div",
      { class: "columns" },
      section("Conditions", table(["Condition", "Status", "Since", "Why"], status.conditions.map(conditionRow))),
      section("Revisions", table(["Revision", "State", "Created", "Members"], revisions.toReversed().map(revisionRow), "")),
    ),
    section("Timeline", table(["Time", "Member", "Decision", "Change"], events.toReversed().map(eventRow), "Nothing has been decided yet.")),
  );
}
