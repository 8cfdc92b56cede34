// A prediction in words.

export const objectLabel = (name) => name.replace(/^\d+_/, "").replaceAll("_", " ");

const percent = (share) => `${Math.round(100 * share)}%`;
const millimetres = (metres) => `${(1000 * metres).toFixed(1)} mm`;

/** Pairs of a name and its value. */
export function figures({ camera, hand, object, contact }) {
  const rows = [
    ["Hand", hand ? `${hand.side}, ${percent(hand.confidence)}` : "none seen"],
    ["Object", object ? `${objectLabel(object.name)}, ${percent(object.confidence)}` : "none that it knows"],
  ];
  if (hand) rows.push(["Wrist depth", `${hand.joints[0][2].toFixed(2)} m${camera.assumed ? " (lens guessed)" : ""}`]);
  if (contact?.in_contact) {
    const parts = Object.keys(contact.parts).filter((part) => contact.parts[part]);
    rows.push(
      ["Touching", parts.join(", ")],
      ["Contact area", `${(1e4 * contact.area).toFixed(1)} cm²`],
      ["Deepest overlap", millimetres(contact.max_penetration)],
    );
  } else if (contact) {
    rows.push(["Touching", "no"], ["Gap", millimetres(contact.min_distance)]);
  }
  return rows;
}
