// Brings a page up to date in place, so that a redraw does not disturb the reader.

// Replaces only the words that differ, so that a selection in the rest of the text stays.
export function updateText(node, text) {
  const [old, wanted] = [node.data, text].map((one) => one.split(/( )/));
  if (old.length !== wanted.length) {
    let [start, end] = [0, 0];
    const shortest = Math.min(old.length, wanted.length);
    while (start < shortest && old[start] === wanted[start]) start++;
    while (start + end < shortest && old.at(-1 - end) === wanted.at(-1 - end)) end++;
    for (const words of [old, wanted]) words.splice(start, 0, words.splice(start, words.length - start - end).join(""));
  }
  let at = 0;
  wanted.forEach((word, index) => {
    if (word !== old[index]) node.replaceData(at, old[index].length, word);
    at += word.length;
  });
}

// Nodes with the same key stand for the same thing: a finding, a figure, a table, or the next of their kind.
function keyOf(node) {
  return [node.nodeName, node.id || node.dataset?.key || (node.nodeName === "P" ? node.className : "")].join();
}

// Makes the children of `parent` like those of `wanted`. Nodes that stay are changed in place, which keeps the
// reader's selection, the zoom of plots, and which stacks are open.
export function update(parent, wanted) {
  const unused = [...parent.childNodes];
  const nodes = [...wanted.childNodes].map((next) => {
    const at = unused.findIndex((one) => keyOf(one) === keyOf(next));
    if (at < 0) return next;
    const [node] = unused.splice(at, 1);
    if (node.nodeType === Node.TEXT_NODE) updateText(node, next.data);
    else if (node.matches(".plot")) node.dataset.plot = next.dataset.plot;
    else {
      if (node.className !== next.className) node.className = next.className;
      for (const { name, value } of next.attributes) if (name !== "open") node.setAttribute(name, value);
      update(node, next);
    }
    return node;
  });
  unused.forEach((node) => node.remove());
  // Moving a node ends a selection in it, so a selected node stays where it is and the others go around it.
  const isSelected = (node) => node.parentNode === parent && getSelection().containsNode(node, true);
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || isSelected(node)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
