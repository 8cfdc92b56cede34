// Draws a live prediction over its frame. A photograph's overlay comes from the server, but a stream has only JSON.
import { interactions } from "./figures.js";

const HAND = "rgb(235 235 245 / 45%)";
const OBJECT = "rgb(70 150 235 / 45%)";
const CONTACT = "rgb(235 40 60)";
const FINGERS = ["rgb(255 150 20)", "rgb(255 235 50)", "rgb(70 220 100)", "rgb(50 225 235)", "rgb(205 110 255)"];
const LINE = 1 / 240; // of the picture's longer side
const QUALITY = 0.9;

/** `frame` and the result are Blobs. */
export async function drawOverlay(frame, prediction) {
  const picture = await createImageBitmap(frame);
  const context = new OffscreenCanvas(picture.width, picture.height).getContext("2d", { willReadFrequently: true });
  const line = LINE * Math.max(picture.width, picture.height);
  context.drawImage(picture, 0, 0);
  picture.close();
  const [fx, fy, cx, cy] = prediction.camera.intrinsics;
  const project = ([x, y, z]) => [(fx * x) / z + cx, (fy * y) / z + cy];
  const all = interactions(prediction);
  for (const object of new Map(all.map(({ object }) => [object?.id, object])).values()) {
    if (object) fillMesh(context, object.vertices.map(project), object.faces, OBJECT);
  }
  for (const { hand, contact } of all.filter(({ hand }) => hand)) {
    const pixels = hand.vertices.map(project);
    fillMesh(context, pixels, hand.faces, HAND);
    context.fillStyle = CONTACT;
    for (const vertex of contact?.hand_vertex_indices ?? []) context.fillRect(...pixels[vertex], line, line);
    Object.assign(context, { lineWidth: line, lineJoin: "round", lineCap: "round" });
    FINGERS.forEach((colour, finger) => {
      context.beginPath();
      for (const joint of [0, ...[1, 2, 3, 4].map((link) => 4 * finger + link)]) context.lineTo(...hand.joints_2d[joint]);
      context.strokeStyle = colour;
      context.stroke();
    });
  }
  return context.canvas.convertToBlob({ type: "image/jpeg", quality: QUALITY });
}

/** As one path of the faces that are wound one way, so that no pixel is tinted twice. */
function fillMesh(context, pixels, faces, colour) {
  context.beginPath();
  for (const face of faces) {
    const [a, b, c] = face.map((vertex) => pixels[vertex]);
    if ((b[0] - a[0]) * (c[1] - a[1]) > (b[1] - a[1]) * (c[0] - a[0])) continue;
    context.moveTo(...a);
    context.lineTo(...b);
    context.lineTo(...c);
  }
  context.fillStyle = colour;
  context.fill();
}
