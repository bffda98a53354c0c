// A large tree keeps what is folded away as the text of `noscript` elements, which a browser need not parse.
function unfold(folded) {
  if (folded) folded.outerHTML = folded.textContent.replaceAll("<\\", "<");
}

function reveal() {
  const id = location.hash.slice(1);
  while (id && !document.getElementById(id)) {
    const folded = [...document.querySelectorAll("noscript")].find((each) => each.textContent.includes(`id="${id}"`));
    if (!folded) return;
    unfold(folded);
    if (document.getElementById(id)) location.replace(location.hash);
  }
}

addEventListener("toggle", (event) => unfold(event.target.querySelector(":scope[open] > noscript")), true);
addEventListener("hashchange", reveal);
reveal();
