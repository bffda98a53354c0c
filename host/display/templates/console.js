// Keeps the page up to date by fetching it again, and posts its forms.
const connection = document.getElementById("connection");
const LOST = "The connection is lost, so this page may be out of date. Trying again.";
const DONE = { approve: "Approved.", edit: "Approved as edited.", deny: "Denied.", answer: "Answered." };
let timer, latest = 0;

// Changes only what differs, so that focus, selection, typing and what is open all stay.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if ("kept" in old.dataset) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (old.id === "prompts") return updatePrompts(old, fresh);
  const key = (node) => node.id || node.nodeName;
  const unused = new Map();
  for (const node of old.childNodes) (unused.get(key(node)) ?? unused.set(key(node), []).get(key(node))).push(node);
  const pairs = [...fresh.childNodes].map((node) => [unused.get(key(node))?.shift(), node]);
  for (const node of [...unused.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [match, node] of pairs) {
    if (match) update(match, node);
    if (match && match === next) next = next.nextSibling;
    else old.insertBefore(match ?? node, next);
  }
}

// A prompt keeps its place when it closes, or a click that was meant for it would approve the next one.
function updatePrompts(old, fresh) {
  const open = new Map([...fresh.children].map((card) => [card.id, card]));
  for (const card of old.children) {
    if (open.has(card.id)) update(card, open.get(card.id));
    else if (!card.querySelector(":disabled")) close(card.querySelector("form"), "Someone else has already answered, or the agent was stopped.");
    open.delete(card.id);
  }
  old.append(...open.values());
}

function close(form, words) {
  form.querySelector("fieldset")?.setAttribute("disabled", "");
  form.querySelector("output").value = words;
}

async function refresh() {
  clearTimeout(timer);
  const began = performance.now(), turn = ++latest;
  let problem = "";
  try {
    if (!document.hidden) {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(15000), redirect: "error" });
      const body = await response.text();
      if (turn !== latest) return;
      if (response.ok) update(document.querySelector("main"), new DOMParser().parseFromString(body, "text/html").querySelector("main"));
      else problem = `This page may be out of date: ${JSON.parse(body).detail}.`;
    }
  } catch {
    problem = LOST;
  }
  if (turn !== latest) return;
  if (connection.textContent !== problem) connection.textContent = problem;
  timer = setTimeout(refresh, problem ? 1000 : Math.max(1000, 4 * (performance.now() - began)));
}

addEventListener("submit", async (event) => {
  const form = event.target, { action, sure } = form.dataset, choice = event.submitter?.value;
  if (!action) return;
  event.preventDefault();
  if (sure && !confirm(sure)) return;
  const output = form.querySelector("output"), text = form.elements.text?.value ?? "";
  // A message keeps its key until it is stored or changed, so sending it again cannot double it.
  if (action === "send" && form.dataset.text !== text) Object.assign(form.dataset, { text, target: crypto.getRandomValues(new Uint32Array(3)).join("-") });
  const payload = choice === "answer" ? { answer: text } : { approved: choice !== "deny", reason: text };
  let body = JSON.stringify({ action, target: form.dataset.target, text, payload });
  if (choice === "edit") {
    const edited = form.elements.edited.value;
    try {
      if (JSON.parse(edited)?.constructor !== Object) throw new Error("it must be an object");
    } catch (error) {
      output.value = `That is not valid JSON: ${error.message}`;
      return;
    }
    body = `${body.slice(0, -2)},"editedArgs":${edited}}}`; // as it was typed, since JavaScript rounds long numbers
  }
  const fields = form.querySelector("fieldset");
  try {
    if (fields) close(form, "");
    const response = await fetch(form.action, { method: "POST", headers: { "Content-Type": "application/json" }, body, redirect: "error" });
    output.value = response.ok ? (DONE[choice] ?? "") : (await response.json()).detail;
    if (fields) fields.disabled = response.ok || response.status === 409;
    if (response.ok && action === "send") (form.reset(), delete form.dataset.text);
    refresh();
  } catch {
    output.value = "The connection is lost, so this may not have arrived. Try again.";
    if (fields) fields.disabled = false;
  }
});
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.form?.id === "send") event.target.form.requestSubmit();
});
document.addEventListener("visibilitychange", refresh);
timer = setTimeout(refresh, 1000);
