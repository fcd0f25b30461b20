// Renders Markdown as DOM nodes. Text only ever becomes text nodes, so HTML in it is shown as it was written.
"use strict";

/** Makes an element with these properties and children. A child that is a string becomes a text node. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Makes a button that copies a text. Browsers give the clipboard only to pages on loopback or HTTPS. */
function copyButton(getText) {
  const onclick = () => navigator.clipboard.writeText(getText());
  return element("button", { className: "quiet", hidden: !navigator.clipboard, onclick }, "Copy");
}

/** Quotes, lists and emphasis that nest more deeply than this stay plain text. */
const MAX_DEPTH = 16;
const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^ *\|? *:?-+:? *(?:\| *:?-+:? *)*\|? *$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>!+.-])/,
    /(?<!`)(?<ticks>`+)(?<code>[^`].{0,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,1000})\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /(?<url>https?:\/\/[^\s<>"`]*[^\s<>"`.,:;!?')\]*_])/,
    /(?<stars>\*{1,3}|~~)(?<starred>[^\s*](?:.{0,1000}?\S)??)(?<!\*)\k<stars>(?!\*)/,
    /(?<!\w)(?<bars>_{1,3})(?<barred>[^\s_](?:.{0,1000}?\S)??)\k<bars>(?!\w)/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);

/** The nodes of a Markdown text, which may end in the middle of anything. */
function renderMarkdown(text) {
  return renderBlocks(text.split(/\r?\n/), 0);
}

function renderBlocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  while (lines.length > 0) {
    if (lines[0].trim() === "") lines.shift();
    else nodes.push((blockReader(lines[0], lines[1]) ?? readParagraph)(lines, depth));
  }
  return nodes;
}

/** The function that takes the block that begins with this line off a list of lines, unless it is a paragraph. */
function blockReader(line, next = "") {
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return readRule;
  if (QUOTE.test(line)) return readQuote;
  if (LIST_ITEM.test(line)) return readList;
  if (line.includes("|") && next.includes("|") && TABLE_RULE.test(next)) return readTable;
}

/** Removes and returns the first lines for which `belongs(line, index)` holds. */
function takeWhile(lines, belongs) {
  const end = lines.findIndex((line, index) => !belongs(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function indentation(line) {
  return line.length - line.trimStart().length;
}

function outdent(line, columns) {
  return line.slice(Math.min(columns, indentation(line)));
}

function readParagraph(lines) {
  const own = takeWhile(lines, (line, index) => line.trim() !== "" && !blockReader(line, lines[index + 1]));
  return element("p", {}, ...renderInline(own.join("\n")));
}

function readHeading(lines) {
  const [, marks, title] = HEADING.exec(lines.shift());
  return element(`h${marks.length}`, {}, ...renderInline(title));
}

function readRule(lines) {
  lines.shift();
  return element("hr", {});
}

function readCode(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.shift());
  const isClosing = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const code = takeWhile(lines, (line) => !isClosing(line)).map((line) => outdent(line, indent.length)).join("\n");
  lines.shift();
  const caption = element("div", {}, element("span", {}, language.trim()), copyButton(() => code));
  return element("div", { className: "code" }, caption, element("pre", {}, element("code", {}, code)));
}

function readQuote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, ...renderBlocks(quoted, depth + 1));
}

function readList(lines, depth) {
  const [, , start] = LIST_ITEM.exec(lines[0]);
  const list = start ? element("ol", { start: Number(start) }) : element("ul", {});
  while (lines.length > 0 && !RULE.test(lines[0])) {
    const [marker, indent, number] = LIST_ITEM.exec(lines[0]) ?? [];
    if (!marker || Boolean(number) !== Boolean(start)) break;
    const first = lines.shift().slice(marker.length);
    const rest = takeWhile(lines, (line) => line.trim() === "" || indentation(line) > indent.length);
    const own = [first, ...rest.map((line) => outdent(line, marker.length))];
    list.append(element("li", {}, ...renderBlocks(own, depth + 1)));
  }
  return list;
}

function readTable(lines) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
  const [head, rule, ...body] = takeWhile(lines, (line) => line.includes("|")).map(cells);
  const alignment = (marks = "") => (!marks.endsWith(":") ? "" : marks.startsWith(":") ? "align-center" : "align-right");
  const row = (tag, texts) => {
    const cell = (text, column) => element(tag, { className: alignment(rule[column]) }, ...renderInline(text));
    return element("tr", {}, ...texts.map(cell));
  };
  const table = element("table", {}, row("th", head), ...body.map((texts) => row("td", texts)));
  return element("div", { className: "table" }, table);
}

function renderInline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), renderSpan(match, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function renderSpan(match, depth) {
  const { escaped, code, label, target, url, stars, starred, bars, barred } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (url || target) {
    // An image becomes a link too, since loading it would tell its host what the conversation holds.
    const href = url ?? target;
    if (!/^(https?:\/\/|mailto:)/i.test(href)) return match[0];
    const children = url ? [url] : renderInline(label, MAX_DEPTH);
    return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
  }
  const marks = stars ?? bars;
  const children = renderInline(starred ?? barred, depth + 1);
  if (marks === "~~") return element("del", {}, ...children);
  if (marks.length === 3) return element("strong", {}, element("em", {}, ...children));
  return element(marks.length === 2 ? "strong" : "em", {}, ...children);
}
