// The hands and objects in 3D. The view starts from where the photograph was taken.
import { ARROWS } from "./box.js";
import * as THREE from "./vendor/three.js";

const SKIN = new THREE.Color("rgb(240, 200, 170)");
const OTHER_SKIN = new THREE.Color("rgb(200, 200, 210)"); // of every hand but the main one
const CONTACT = new THREE.Color("rgb(235, 40, 60)");
const OBJECT = new THREE.Color("rgb(70, 150, 235)");
const DISTANCE = 3.6; // radii of the meshes, which are scaled to a radius of 1
const KEY_TURN = Math.PI / 12; // radians
const KEY_ZOOMS = { "+": 0.8, "=": 0.8, "-": 1.25 }; // factors of the distance
const EASING = 0.2; // the share of the way to a new frame's scale that a live view goes

export class Viewer {
  #camera = new THREE.PerspectiveCamera(35, 1, 0.05, 50);
  #scene = new THREE.Scene();
  #group = new THREE.Group();
  #handMaterial = new THREE.MeshLambertMaterial({ vertexColors: true, side: THREE.DoubleSide });
  #objectMaterial = new THREE.MeshLambertMaterial({ color: OBJECT, transparent: true });
  #framed = false;
  #renderer;
  #controls;

  /** Throws if the browser has no WebGL. */
  constructor(canvas) {
    this.#renderer = new THREE.WebGLRenderer({ canvas, antialias: true, alpha: true });
    this.#renderer.setPixelRatio(devicePixelRatio);
    const lamp = new THREE.DirectionalLight(0xffffff, 2);
    lamp.position.set(-1, 2, 0);
    this.#camera.add(lamp).position.set(0, 0, DISTANCE);
    this.#scene.add(this.#camera, new THREE.HemisphereLight(0xffffff, 0x707070, 1.3));
    this.#scene.add(this.#group);
    this.#controls = new THREE.OrbitControls(this.#camera, canvas);
    Object.assign(this.#controls, { minDistance: 0.3, maxDistance: 12 });
    this.#controls.addEventListener("change", () => this.#draw());
    // Scrolling past the view scrolls the page: a finger turns it sideways, and the wheel zooms once it has the focus.
    canvas.style.touchAction = "pan-y";
    const focused = () => document.activeElement === canvas;
    canvas.addEventListener("wheel", (event) => focused() || event.stopImmediatePropagation(), { capture: true });
    canvas.addEventListener("keydown", (event) => this.#press(event));
    new ResizeObserver(() => {
      this.#renderer.setSize(canvas.clientWidth, canvas.clientHeight, false);
      this.#camera.aspect = canvas.clientWidth / canvas.clientHeight;
      this.#camera.updateProjectionMatrix();
      this.#draw();
    }).observe(canvas);
  }

  /** Show a prediction's interactions, the main one first. `live` keeps the user's view and eases the zoom. */
  show(interactions, live) {
    const hands = interactions.filter(({ hand }) => hand);
    const objects = [...new Map(interactions.flatMap(({ object }) => (object ? [[object.id, object]] : []))).values()];
    for (const mesh of this.#group.children) mesh.geometry.dispose();
    this.#group.clear();
    for (const [index, { hand, contact }] of hands.entries()) {
      const [touching, skin] = [new Set(contact?.hand_vertex_indices), index ? OTHER_SKIN : SKIN];
      const colours = hand.vertices.flatMap((_, vertex) => (touching.has(vertex) ? CONTACT : skin).toArray());
      const geometry = geometryOf(hand).setAttribute("color", new THREE.Float32BufferAttribute(colours, 3));
      this.#group.add(new THREE.Mesh(geometry, this.#handMaterial));
    }
    for (const object of objects) this.#group.add(new THREE.Mesh(geometryOf(object), this.#objectMaterial));
    const points = [...hands.map(({ hand }) => hand), ...objects].flatMap((part) => part.vertices);
    this.#framed &&= live;
    if (points.length) this.#frame(points.map((point) => new THREE.Vector3(...toThree(point))));
    this.#draw();
  }

  set seeThrough(on) {
    this.#objectMaterial.opacity = on ? 0.35 : 1;
    this.#draw();
  }

  #frame(points) {
    const { center, radius } = new THREE.Sphere().setFromPoints(points);
    const scale = this.#framed ? (1 - EASING) * this.#group.scale.x + EASING / radius : 1 / radius;
    this.#group.scale.setScalar(scale);
    this.#group.position.copy(center).multiplyScalar(-scale);
    if (this.#framed) return;
    this.#camera.position.copy(center).setLength(-DISTANCE);
    this.#controls.target.set(0, 0, 0);
    this.#controls.update();
    this.#framed = true;
  }

  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in ARROWS) {
      const [right, down] = ARROWS[event.key];
      this.#controls.rotateLeft(right * KEY_TURN);
      this.#controls.rotateUp(down * KEY_TURN);
    } else if (event.key in KEY_ZOOMS) {
      this.#controls.dollyIn(KEY_ZOOMS[event.key]);
    } else return;
    event.preventDefault();
  }

  #draw() {
    this.#renderer.render(this.#scene, this.#camera);
  }
}

/** From OpenCV's camera frame to one with y up. */
const toThree = ([x, y, z]) => [x, -y, -z];

function geometryOf({ vertices, faces }) {
  const geometry = new THREE.BufferGeometry()
    .setIndex(faces.flat())
    .setAttribute("position", new THREE.Float32BufferAttribute(vertices.flatMap(toThree), 3));
  geometry.computeVertexNormals();
  return geometry;
}
