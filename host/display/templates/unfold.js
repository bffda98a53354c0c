// A large tree keeps what is folded away in templates, which cost a browser little until they are used.
const unfold = (template) => template?.replaceWith(template.content);
const holds = (template, id) =>
  template.content.getElementById(id) || [...template.content.querySelectorAll("template")].some((each) => holds(each, id));

function reveal() {
  const id = location.hash.slice(1);
  while (id && !document.getElementById(id)) {
    const template = [...document.querySelectorAll("template")].find((each) => holds(each, id));
    if (!template) return;
    unfold(template);
    if (document.getElementById(id)) location.replace(location.hash);
  }
}

addEventListener("toggle", (event) => unfold(event.target.querySelector(":scope[open] > template")), true);
addEventListener("hashchange", reveal);
reveal();
