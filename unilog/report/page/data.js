// The report of data.py, and the pools of pools.py. Fields at their defaults are left out of the JSON.

function bytesOf(pool) {
  const text = atob(byId(`pool-${pool}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

async function numbersOf(pool) {
  const inflated = new Blob([bytesOf(pool)]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(inflated).arrayBuffer());
  const bytes = new Uint8Array(planes.length);
  const count = planes.length / 8;
  for (let plane = 0; plane < 8; plane++) {
    for (let i = 0; i < count; i++) bytes[8 * i + plane] = planes[plane * count + i];
  }
  return new Float64Array(bytes.buffer);
}

const report = JSON.parse(byId("report").textContent);
const pools = {
  x: await numbersOf("x"),
  y: await numbersOf("y"),
  counts: await numbersOf("counts"),
  files: bytesOf("files"),
};
const allPanels = report.sections.flatMap((section) => section.panels);
for (const panel of allPanels) {
  panel.items = (panel.items ?? []).sort((a, b) => a.run - b.run);
  panel.absent ??= [];
}

function pointsOf({ x, y, count, steps }) {
  const from = (pool, offset) => pool.subarray(offset, offset + count);
  return { x: from(pools.x, x), y: from(pools.y, y), steps: steps === undefined ? null : from(pools.x, steps) };
}

function histogramsOf(item) {
  let countsAt = item.counts;
  let edgesAt = item.y;
  return Array.from(pools.x.subarray(item.x, item.x + item.count), (x, index) => {
    const step = pools.x[item.x + item.count + index];
    const [notFinite, edgeCount, bins] = pools.counts.subarray(countsAt, countsAt + 3);
    const counts = pools.counts.subarray(countsAt + 3, countsAt + 3 + bins);
    const given = pools.y.subarray(edgesAt, edgesAt + edgeCount);
    countsAt += 3 + bins;
    edgesAt += edgeCount;
    const even = (_, i) => given[0] * (1 - i / bins) + given[1] * (i / bins);
    const edges = edgeCount === bins + 1 ? given : Float64Array.from({ length: bins + 1 }, even);
    return { x, step, notFinite, edges, counts, total: counts.reduce((sum, count) => sum + count, 0) };
  });
}

function addressOf(picture) {
  const bytes = pools.files.subarray(picture.offset, picture.offset + picture.size);
  picture.address ??= URL.createObjectURL(new Blob([bytes], { type: picture.reduced ? "image/webp" : "image/png" }));
  return picture.address;
}
