// Brings a page up to date in place, so that a redraw does not disturb the reader.

// Replaces only the words that differ, so that a selection in the rest of the text stays.
export function updateText(node, text) {
  if (node.data === text) return;
  const [old, wanted] = [node.data, text].map((one) => one.split(/( )/));
  // common[i][j] is the number of characters that old from i on and wanted from j on can have in common.
  const common = Array.from({ length: old.length + 1 }, () => new Uint32Array(wanted.length + 1));
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = wanted.length - 1; j >= 0; j--) {
      const kept = old[i] === wanted[j] ? old[i].length + common[i + 1][j + 1] : 0;
      common[i][j] = Math.max(kept, common[i + 1][j], common[i][j + 1]);
    }
  }
  for (let [i, j, at] = [0, 0, 0]; i < old.length || j < wanted.length; ) {
    if (i < old.length && old[i] === wanted[j]) [i, j, at] = [i + 1, j + 1, at + old[i].length];
    else if (j === wanted.length || (i < old.length && common[i + 1][j] >= common[i][j + 1])) node.deleteData(at, old[i++].length);
    else {
      node.insertData(at, wanted[j]);
      at += wanted[j++].length;
    }
  }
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
