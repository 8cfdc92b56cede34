// The hand and object in 3D. The view starts from where the photograph was taken.
import * as THREE from "./vendor/three.js";

const SKIN = new THREE.Color("rgb(240, 200, 170)");
const CONTACT = new THREE.Color("rgb(235, 40, 60)");
const OBJECT = new THREE.Color("rgb(70, 150, 235)");
const DISTANCE = 3.6; // radii of the meshes, which are scaled to a radius of 1

export class Viewer {
  #camera = new THREE.PerspectiveCamera(35, 1, 0.05, 50);
  #scene = new THREE.Scene();
  #group = new THREE.Group();
  #hand = new THREE.Mesh(undefined, new THREE.MeshLambertMaterial({ vertexColors: true, side: THREE.DoubleSide }));
  #object = new THREE.Mesh(undefined, new THREE.MeshLambertMaterial({ color: OBJECT, transparent: true }));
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
    this.#scene.add(this.#group.add(this.#hand, this.#object));
    this.#controls = new THREE.OrbitControls(this.#camera, canvas);
    Object.assign(this.#controls, { minDistance: 1, maxDistance: 12 });
    this.#controls.addEventListener("change", () => this.#draw());
    new ResizeObserver(() => {
      this.#renderer.setSize(canvas.clientWidth, canvas.clientHeight, false);
      this.#camera.aspect = canvas.clientWidth / canvas.clientHeight;
      this.#camera.updateProjectionMatrix();
      this.#draw();
    }).observe(canvas);
    this.show(null);
  }

  /** Show a prediction, or nothing for null. `live` keeps the user's view and eases the zoom. */
  show(prediction, live = false) {
    const { hand, object, contact } = prediction ?? {};
    setGeometry(this.#hand, hand);
    setGeometry(this.#object, object);
    if (hand) {
      const touching = new Set(contact?.hand_vertex_indices);
      const colours = hand.vertices.flatMap((_, index) => (touching.has(index) ? CONTACT : SKIN).toArray());
      this.#hand.geometry.setAttribute("color", new THREE.Float32BufferAttribute(colours, 3));
    }
    if (hand || object) {
      const points = [hand, object].flatMap((part) => part?.vertices ?? []).map(toThree);
      const { center, radius } = new THREE.Sphere().setFromPoints(points.map((point) => new THREE.Vector3(...point)));
      const following = live && this.#framed;
      const scale = following ? 0.8 * this.#group.scale.x + 0.2 / radius : 1 / radius;
      this.#group.scale.setScalar(scale);
      this.#group.position.copy(center).multiplyScalar(-scale);
      if (!following) {
        this.#camera.position.copy(center).setLength(-DISTANCE);
        this.#controls.target.set(0, 0, 0);
        this.#controls.update();
      }
      this.#framed = live;
    }
    this.#draw();
  }

  set seeThrough(on) {
    this.#object.material.opacity = on ? 0.35 : 1;
    this.#draw();
  }

  #draw() {
    this.#renderer.render(this.#scene, this.#camera);
  }
}

/** From OpenCV's camera frame to one with y up. */
const toThree = ([x, y, z]) => [x, -y, -z];

function setGeometry(mesh, part) {
  mesh.visible = Boolean(part);
  if (!part) return;
  mesh.geometry.dispose();
  mesh.geometry = new THREE.BufferGeometry()
    .setIndex(part.faces.flat())
    .setAttribute("position", new THREE.Float32BufferAttribute(part.vertices.flatMap(toThree), 3));
  mesh.geometry.computeVertexNormals();
}
