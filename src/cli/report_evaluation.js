// The report of `qdist evaluate`. A figure that is not finite is null, and so is an error from too few tokens.
const CLEAR_ERRORS = 2; // a difference counts from so many of its standard errors

function estimate(model, key, format, formatError) {
  const value = model[key], error = model[key + "_error"];
  if (!Number.isFinite(value)) return value === null ? "not finite" : "";
  return format(value) + (Number.isFinite(error) ? " \u00b1 " + formatError(error) : "");
}

const twoDigits = number => number === 0 ? "0" : number >= 10 ? count(Math.round(number)) : number.toPrecision(2);
const divergenceOf = model => estimate(model, "kl_divergence", figure, twoDigits);
const agreementOf = model => estimate(model, "top_token_agreement", percent, percent);
const perplexityOf = model => estimate(model, "perplexity", number => number.toFixed(2), twoDigits);
const bitsOf = model => model.bits_per_weight.toFixed(2);

// Both saw the same text, so their errors are partly the same, and this errs towards a tie.
function standing(candidate, best) {
  if (candidate === best) return "best";
  const gap = candidate.kl_divergence - best.kl_divergence;
  const errors = [candidate.kl_divergence_error, best.kl_divergence_error];
  if (gap > 0 && errors.includes(null)) return "higher, but the errors are unknown";
  return gap <= CLEAR_ERRORS * Math.hypot(...errors) ? "within the errors of the best" : "worse";
}

function verdictOn([best, ...others]) {
  if (!best) return "No candidate has a finite divergence.";
  if (report.candidates.length === 1) return "To rank several files, give them all to qdist evaluate.";
  const close = others.filter(other => standing(other, best) !== "worse"), names = close.map(other => visible(other.path));
  const lead = `${visible(best.path)} is best: it has the lowest divergence.`;
  if (!close.length) return `${lead} Its lead is beyond the errors.`;
  if (best.kl_divergence_error === null) return `${lead} The text is too short to give errors, so that may be chance.`;
  return `${lead} Its lead over ${names.join(", ")} is within the errors; more text may tell them apart.`;
}

function drawBest(best) {
  byId("cards").append(
    card("KL divergence", divergenceOf(best), report.candidates.length > 1 ? "of the best candidate" : "from the reference"),
    card("Same top token", agreementOf(best), "as the reference"),
    card("Perplexity", perplexityOf(best), `the reference has ${perplexityOf(report.reference)}`),
    card("Size", size(best.bytes), `${bitsOf(best)} bits per weight`));
}

function drawCandidates(ranked) {
  const {candidates, reference} = report;
  const remark = model => model === reference ? "the reference"
                        : candidates.length > 1 && ranked.includes(model) ? standing(model, ranked[0]) : "";
  drawTable("candidates", [
    {heading: "Model", style: "name", cell: model => visible(model.path)},
    {heading: "KL divergence", style: "number", cell: divergenceOf},
    {heading: "Same top token", style: "number", cell: agreementOf},
    {heading: "Perplexity", style: "number", cell: perplexityOf},
    {heading: "Bits per weight", style: "number", cell: bitsOf},
    {heading: "Size", style: "number", cell: model => size(model.bytes)},
    {heading: "By divergence", cell: model => make(model === ranked[0] ? "b" : "span", {}, remark(model))},
  ], [...ranked, ...candidates.filter(candidate => !ranked.includes(candidate)), reference]);
  byId("basis").textContent = `Measured on ${count(report.scored_tokens)} tokens of ${visible(report.text)}. Each \u00b1 is a ` +
    `standard error. A difference is within the errors up to ${CLEAR_ERRORS} times their combined size.`;
  for (const model of candidates.filter(candidate => candidate.unrounded_activations))
    byId("notes").append(make("p", {}, `Note: ${visible(model.path)} is measured by its weights alone, and its runtime ` +
                                       `also rounds activations to ${visible(model.unrounded_activations)}.`));
}

function drawSuggestions() {
  byId("dearest").hidden = report.suggestions.length === 0;
  byId("dearest-heading").textContent = `The tensors that cost ${visible(report.candidates[0].path)} most`;
  drawTable("suggestions", [
    {heading: "Tensor", style: "name", cell: entry => visible(entry.tensor)},
    {heading: "KL divergence", style: "number", cell: entry => figure(entry.kl_divergence)},
    {heading: "Scheme", cell: entry => entry.scheme},
    {heading: "Next scheme", cell: entry => entry.next_scheme},
    {heading: "Extra size", style: "number", cell: entry => "+" + size(entry.more_bytes)},
    {heading: "Rule", style: "name rule", cell: entry => visible(entry.rule)},
  ], report.suggestions);
}

function drawEvaluation() {
  const ranked = report.candidates.filter(candidate => Number.isFinite(candidate.kl_divergence))
    .sort((a, b) => a.kl_divergence - b.kl_divergence || a.bytes - b.bytes);
  byId("evaluation").hidden = false;
  drawTitle(`Evaluation against ${report.reference.path}`);
  byId("verdict").textContent = verdictOn(ranked);
  if (ranked.length) drawBest(ranked[0]);
  drawCandidates(ranked);
  drawPlot(ranked);
  drawSuggestions();
}
