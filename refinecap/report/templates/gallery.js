"use strict";
// Cards are rendered in batches of BATCH_SIZE, so the page stays responsive with thousands of
// images. Dataset strings are inserted only as text nodes, never as HTML.
const BATCH_SIZE = 24;
const getElement = (id) => document.getElementById(id);
const cards = JSON.parse(getElement("card-data").textContent);
const thumbnails = JSON.parse(getElement("thumbnail-data").textContent);
const systemClasses = ["system-a", "system-b"];
const systemNames = ["systemA", "systemB"].map((key) => getElement("gallery").dataset[key]);

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function unpackBoxes(card, width, height) {
  const coordinates = Array.from(atob(card.boxes), (byte) => byte.charCodeAt(0) / 255);
  return Array.from({ length: coordinates.length / 4 }, (_, index) => {
    const [left, top, right, bottom] = coordinates.slice(4 * index, 4 * index + 4);
    const size = { width: Math.max(right - left, 0) * width, height: Math.max(bottom - top, 0) * height };
    return { x: left * width, y: top * height, ...size };
  });
}

// Returns the image element and highlightRegion(region), where null clears the highlight.
function renderImage(card) {
  const dataUrl = thumbnails[card.index] && `data:image/webp;base64,${thumbnails[card.index]}`;
  if (!card.boxes) return [dataUrl && Object.assign(new Image(), { src: dataUrl, alt: card.id }), null];
  const [width, height] = card.size;
  const boxes = unpackBoxes(card, width, height);
  const svg = createSvgElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": card.id });
  if (dataUrl) svg.append(createSvgElement("image", { href: dataUrl, width, height }));
  const highlightGroup = createSvgElement("g", {});
  // Regions are sorted by descending confidence. Opacity decays with rank, so that 50 boxes do not
  // occlude the image.
  const computeOpacity = (rank) => Math.max(0.12, 0.95 * 0.87 ** rank);
  svg.append(
    ...boxes.map((box, rank) => createSvgElement("rect", { class: "region", opacity: computeOpacity(rank), ...box })),
    highlightGroup,
  );
  const highlightRegion = (region) => {
    const box = boxes[region];
    svg.classList.toggle("has-highlight", Boolean(box));
    if (!box) return highlightGroup.replaceChildren();
    const boxPath = `M${box.x} ${box.y}h${box.width}v${box.height}h${-box.width}z`;
    highlightGroup.replaceChildren(
      createSvgElement("path", { class: "overlay", d: `M0 0H${width}V${height}H0z${boxPath}` }),
      createSvgElement("rect", { class: "highlight", ...box }),
    );
  };
  return [svg, highlightRegion];
}

function renderConcept([word, confidence, inReference, region], highlightRegion) {
  const tag = region === null ? "span" : "button";
  const className = inReference ? "concept in-reference" : "concept";
  const chip = createElement(tag, className, word, createElement("small", "", confidence.toFixed(2)));
  chip.style.setProperty("--confidence", `${100 * confidence}%`);
  if (region === null) return chip;
  const setActive = (isActive) => {
    chip.closest(".card").querySelector(".active")?.classList.remove("active");
    chip.classList.toggle("active", isActive);
    highlightRegion(isActive ? region : null);
  };
  for (const event of ["mouseenter", "focus", "click"]) chip.addEventListener(event, () => setActive(true));
  for (const event of ["mouseleave", "blur"]) {
    chip.addEventListener(event, () => chip.classList.contains("active") && setActive(false));
  }
  return chip;
}

function renderWord(piece, logitBias) {
  if (!logitBias) return [piece];
  const text = piece.trimStart();
  const className = `word ${logitBias > 0 ? "positive" : "negative"}`;
  const word = createElement("span", className, createElement("span", "", text));
  word.dataset.logitBias = (logitBias > 0 ? "+" : "−") + Math.abs(logitBias).toFixed(2);
  word.style.setProperty("--bias-opacity", `${6 + 22 * Math.tanh(Math.abs(logitBias) / 2)}%`);
  return text === piece ? [word] : [" ", word];
}

function renderCaption(output, systemIndex) {
  const scoreText = "score" in output ? `CIDEr-D ${output.score.toFixed(2)}` : "";
  const words = output.words.flatMap((piece, index) => renderWord(piece, output.logit_biases?.[index]));
  const caption = createElement("p", "caption", ...words);
  caption.dir = "auto";
  if (output.truncated) caption.append(createElement("span", "truncation-marker", " … truncated"));
  const score = createElement("small", "", scoreText);
  return [createElement("div", `label ${systemClasses[systemIndex]}`, systemNames[systemIndex], score), caption];
}

function renderCard(card) {
  const [image, highlightRegion] = renderImage(card);
  const mediaColumn = createElement("div", "card-media", image ?? "");
  card.outputs.forEach((output, systemIndex) => {
    if (!output.concepts) return;
    const chips = output.concepts.map((concept) => renderConcept(concept, highlightRegion));
    mediaColumn.append(
      createElement("div", `label ${systemClasses[systemIndex]}`, `${systemNames[systemIndex]} concepts`),
      createElement("div", "concepts", ...chips),
    );
  });
  const textColumn = createElement("div", "card-text", ...card.outputs.flatMap(renderCaption));
  if (card.references.length) {
    const paragraphs = card.references.map((text) => Object.assign(createElement("p", "", text), { dir: "auto" }));
    textColumn.append(createElement("div", "references", createElement("div", "label", "References"), ...paragraphs));
  }
  const idLabel = createElement("p", "image-id", `Image ${card.id}`);
  if (!mediaColumn.childElementCount) {
    textColumn.prepend(idLabel);
    return createElement("article", "panel card", textColumn);
  }
  mediaColumn.append(idLabel);
  return createElement("article", "panel card", mediaColumn, textColumn);
}

const normalizeText = (text) => text.normalize("NFC").toLowerCase();

function buildSearchText(card) {
  const outputTexts = card.outputs.flatMap((output) => [
    output.words.join(""),
    ...(output.concepts ?? []).map(([word]) => word),
  ]);
  return normalizeText([card.id, ...card.references, ...outputTexts].join("\n"));
}

// Ascending sort keys. An image without references has no score; its NaN key sorts last.
const sortKeyFunctions = {
  dataset: () => 0,
  "score-descending": ([, outputB]) => -outputB.score,
  "score-ascending": ([, outputB]) => outputB.score,
  "delta-descending": ([outputA, outputB]) => outputA.score - outputB.score,
  "delta-ascending": ([outputA, outputB]) => outputB.score - outputA.score,
};
let matchingCards = [];

function renderNextBatch() {
  const renderedCount = getElement("cards").childElementCount;
  getElement("cards").append(...matchingCards.slice(renderedCount, renderedCount + BATCH_SIZE).map(renderCard));
  getElement("show-more").hidden = renderedCount + BATCH_SIZE >= matchingCards.length;
}

function updateGallery() {
  const terms = normalizeText(getElement("search").value).split(/\s+/).filter(Boolean);
  const computeKey = sortKeyFunctions[getElement("order").value];
  const getSortKey = (card) => (Number.isNaN(computeKey(card.outputs)) ? Number.MAX_VALUE : computeKey(card.outputs));
  matchingCards = cards.filter((card) =>
    terms.every((term) => (card.searchText ??= buildSearchText(card)).includes(term)),
  );
  matchingCards.sort((left, right) => getSortKey(left) - getSortKey(right));
  const totalText = `${cards.length.toLocaleString("en")} image${cards.length === 1 ? "" : "s"}`;
  getElement("count").value = terms.length ? `${matchingCards.length.toLocaleString("en")} of ${totalText}` : totalText;
  if (getElement("gallery").getBoundingClientRect().top < 0) getElement("gallery").scrollIntoView();
  getElement("cards").replaceChildren();
  renderNextBatch();
}

cards.forEach((card, index) => (card.index = index));
getElement("search").addEventListener("input", updateGallery);
getElement("order").addEventListener("change", updateGallery);
getElement("show-more").addEventListener("click", renderNextBatch);
const scrollObserver = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && renderNextBatch(), {
  rootMargin: "600px",
});
scrollObserver.observe(getElement("show-more"));
updateGallery();
