// Pictures: from a user's file to a blob worth keeping, and from that to the screen and the server.

import { element, iconButton } from "./dom.js";

const MAX_FILE_MIB = 64;
// Every request carries the conversation's pictures again, so each must be small.
const KEPT_BYTES = 2 << 20;
const KEPT_PIXELS = 2048 * 2048;
const KEPT_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

/** The file's own bytes if they are few enough, or else a smaller picture of what it shows. */
export async function prepared(file) {
  if (file.size > MAX_FILE_MIB << 20) {
    throw new Error(`${file.name} is too large: the limit is ${MAX_FILE_MIB} MiB.`);
  }
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  try {
    const scale = Math.min(1, Math.sqrt(KEPT_PIXELS / (bitmap.width * bitmap.height)));
    if (scale === 1 && file.size <= KEPT_BYTES && KEPT_TYPES.includes(file.type)) {
      // A copy, since a File becomes unreadable when what is on the disk changes.
      return new Blob([await file.arrayBuffer()], { type: file.type });
    }
    return await redrawn(bitmap, scale, file.type !== "image/jpeg");
  } finally {
    bitmap.close();
  }
}

async function redrawn(bitmap, scale, lossless) {
  const [width, height] = [bitmap.width, bitmap.height].map((n) => Math.floor(n * scale) || 1);
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const exact = lossless && (await canvas.convertToBlob({ type: "image/png" }));
  if (exact && exact.size <= KEPT_BYTES) return exact;
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

/** Gives undefined for a blob whose file the browser has lost. */
export function dataUrl(blob) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result ?? undefined);
    reader.readAsDataURL(blob);
  });
}

/** A list of `{name, blob}`. With `remove`, each has a button that calls it. */
export function thumbnails(pictures, remove) {
  const items = pictures.map((picture) => {
    const button = remove && iconButton("close", `Remove ${picture.name}`, () => remove(picture));
    return element("li", {}, thumbnail(picture), button);
  });
  return element("ul", { className: "pictures", ariaLabel: "Pictures" }, ...items);
}

function thumbnail({ name, blob }) {
  if (!blob) return element("span", { className: "hint" }, `${name} is not stored.`);
  const image = element("img", { src: URL.createObjectURL(blob), alt: name, title: name });
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  return image;
}
