// A prediction in words, with no more digits than the model can vouch for.

const LENSES = { given: "your lens", exif: "lens from EXIF", guess: "lens guessed" };
const NO_OBJECT = { none: "none, as you said", known: "none that it knows" }; // by the option `object`
const AREA_STEP = 5; // cm²; a small shift of the hand changes the area by a fifth
const HIGHEST_PERCENT = 99; // rounding must not make a certainty

export const objectLabel = (name) => name.replace(/^\d+_/, "").replaceAll("_", " ");

/** The main hand's parts, even if they are empty, and then those of `others`. */
export const interactions = (prediction) => [prediction, ...prediction.others];

const sure = (chance) => `${Math.min(HIGHEST_PERCENT, Math.round(100 * chance))}% sure`;
const millimetres = (metres) => (metres < 0.001 ? "under 1 mm" : `about ${Math.round(1000 * metres)} mm`);

function area(squareMetres) {
  const cm2 = 1e4 * squareMetres;
  return cm2 < AREA_STEP ? `under ${AREA_STEP} cm²` : `about ${AREA_STEP * Math.round(cm2 / AREA_STEP)} cm²`;
}

/** Pairs of a name and its value for one hand. What the user asserted in `hints` gets no percentage. */
export function figures({ hand, object, contact }, camera, hints) {
  const handHint = hints.hand ? "as you said" : hints.hand_box && "in your box";
  const basis = object && (object.name === hints.object ? "as you said" : sure(object.confidence));
  const named = object?.name && `${objectLabel(object.name)}, ${basis}`;
  const unnamed = object && `no name, ${basis} of a thing`;
  const rows = [
    ["Hand", hand ? `${hand.side}, ${handHint || `${sure(hand.confidence)} of a hand`}` : "none seen"],
    ["Object", named || unnamed || (NO_OBJECT[hints.object] ?? "none seen")],
  ];
  if (object && !object.name) {
    rows.push(["Shape", `an estimate, about ${object.size.map((metres) => Math.round(100 * metres)).join(" × ")} cm`]);
  }
  if (hand) rows.push(["Wrist depth", `about ${Number(hand.joints[0][2].toPrecision(2))} m, ${LENSES[camera.source]}`]);
  if (contact?.in_contact) {
    const parts = Object.keys(contact.parts).filter((part) => contact.parts[part]);
    rows.push(
      ["Touching", parts.join(", ")],
      ["Contact area", area(contact.area)],
      ["Deepest overlap", millimetres(contact.max_penetration)],
    );
  } else if (contact) {
    rows.push(["Touching", "no"], ["Gap", millimetres(contact.min_distance)]);
  }
  return rows;
}

/** The title of the hand at `index` of `all`, the prediction's interactions. */
export function title(all, index) {
  if (all.length === 1) return "";
  const holder = all.findIndex(({ object }) => object && object.id === all[index].object?.id);
  if (index === 0) return "Hand 1, the main one";
  return `Hand ${index + 1}${holder >= 0 && holder < index ? `, on the same object as hand ${holder + 1}` : ""}`;
}
