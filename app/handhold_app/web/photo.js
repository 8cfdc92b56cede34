// A picture to predict: its bytes, and how a shell command gets at them.

const MOST_BYTES = 2 ** 25; // the server's limit; a larger file is not worth reading into memory

export class Photo {
  #read;
  #bytes = null;

  /**
   * `read` gives a promise of a Blob. `url` is where the server has the picture, and `unsaved` says that it is in no
   * file or address at all. Photos with the same `source`, such as a webcam's frames, share their options.
   */
  constructor(name, read, { url = null, unsaved = false, source = this } = {}) {
    Object.assign(this, { name, url, unsaved, source });
    this.#read = read;
  }

  /** A file on the user's disk. */
  static file(file) {
    return new Photo(file.name, () => copy(file));
  }

  /** Pixels from the clipboard or a camera. The name holds the time, so that it clashes with no saved picture. */
  static unsaved(blob, kind, source) {
    const time = new Date().toISOString().replace(/\D/g, "");
    const suffix = blob.type.match(/^image\/(\w+)$/)?.[1] ?? "image";
    return new Photo(`${kind}-${time}.${suffix}`, () => copy(blob), { unsaved: true, source });
  }

  static example() {
    const url = new URL("static/example.jpg", location.href).href;
    const read = async () => {
      const response = await fetch(url).catch(() => null);
      if (!response?.ok) throw new Error("The example did not load. Check that the server is still running.");
      return response.blob();
    };
    return new Photo("example.jpg", read, { url });
  }

  /** Read once and kept, so that renaming or editing the file later changes nothing. */
  async bytes() {
    return (this.#bytes ??= await this.#read());
  }
}

async function copy(blob) {
  if (blob.size > MOST_BYTES) throw new Error(`That file is over ${MOST_BYTES / 2 ** 20} MB. Choose a smaller one.`);
  const bytes = await blob.arrayBuffer().catch(() => {
    throw new Error("That could not be read as a file. Choose a photograph.");
  });
  return new Blob([bytes]);
}
