// Frames from the user's camera, as JPEG blobs.

const LONGEST_SIDE = 640;
const REASONS = {
  NotAllowedError: "The browser may not use the camera. Allow it for this page, then try again.",
  NotFoundError: "No camera was found. Connect one, or choose a photograph.",
  NotReadableError: "The camera is busy. Close the program that uses it, then try again.",
};

export class Webcam {
  #video = Object.assign(document.createElement("video"), { muted: true, playsInline: true });
  #canvas = document.createElement("canvas");

  async start() {
    if (!navigator.mediaDevices) throw new Error("Browsers allow the webcam only on localhost or over HTTPS.");
    this.#video.srcObject = await navigator.mediaDevices
      .getUserMedia({ video: { facingMode: "environment" } })
      .catch((error) => {
        throw new Error(REASONS[error.name] ?? `The camera did not start: ${error.message}`);
      });
    await this.#video.play();
  }

  async frame() {
    if (!this.#video.srcObject.active) throw new Error("The camera was disconnected.");
    const { videoWidth, videoHeight } = this.#video;
    const scale = Math.min(1, LONGEST_SIDE / Math.max(videoWidth, videoHeight));
    const canvas = Object.assign(this.#canvas, { width: videoWidth * scale, height: videoHeight * scale });
    canvas.getContext("2d").drawImage(this.#video, 0, 0, canvas.width, canvas.height);
    return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.9));
  }

  stop() {
    this.#video.srcObject?.getTracks().forEach((track) => track.stop());
  }
}
