// Draws the containers on one canvas, since thousands of them would be too many elements.
"use strict";
(() => {
  const element = (id) => document.getElementById(id);
  const canvas = element("chart");
  if (!canvas) return;
  const data = JSON.parse(element("data").textContent);
  const pen = canvas.getContext("2d", { willReadFrequently: true });
  const RIGHT = 12, CHART_TOP = 8, CHART_HEIGHT = 80, ROWS_TOP = 116, ROWS_HEIGHT = 560, ROW = 20, LABELLED = 11;
  const STATES = ["busy", "idle", "starting", "waiting"];
  let rows, from, to, left, width, rowHeight, colours, drawn, drag;

  const x = (time) => left + ((time - from) / (to - from)) * width;
  const timeAt = (px) => from + (Math.min(width, Math.max(0, px - left)) / width) * (to - from);
  const rowAt = (py) => Math.floor((py - ROWS_TOP) / rowHeight);

  function clock(seconds) {
    if (seconds < 120) return `${+seconds.toFixed(3)} s`;
    const ms = Math.round(seconds * 1000), hours = Math.floor(ms / 3600000), minutes = Math.floor(ms / 60000) % 60;
    const rest = (ms % 60000) / 1000;
    return [hours && `${hours} h`, minutes && `${minutes} min`, rest && `${rest} s`].filter(Boolean).join(" ");
  }

  // For each state, how much of each pixel column these rows spend in it.
  function columns(some) {
    const sums = Object.fromEntries(STATES.map((state) => [state, new Float32Array(width + 2)]));
    const add = (state, start, stop, weight) => {
      const a = Math.max(0, x(start) - left), b = Math.min(width, x(stop) - left), changes = sums[state];
      if (b <= a) return;
      const i = Math.floor(a), j = Math.floor(b);
      changes[i] += weight * (i + 1 - a);
      changes[i + 1] += weight * (a - i);
      changes[j] -= weight * (j + 1 - b);
      changes[j + 1] -= weight * (b - j);
    };
    for (const { phases, load } of some) {
      ["waiting", "starting", "idle"].forEach((state, i) => add(state, phases[i], phases[i + 1], 1));
      for (const [start, stop, share] of load) {
        add("busy", start, stop, share);
        add("idle", start, stop, -share);
      }
    }
    for (const sum of Object.values(sums)) for (let i = 1; i < width; i++) sum[i] += sum[i - 1];
    return sums;
  }

  // Equal columns are drawn as one rectangle, which is what keeps long timelines quick.
  function stack(sums, bottom, unit) {
    for (let i = 0, j; i < width; i = j) {
      for (j = i + 1; j < width && STATES.every((s) => Math.abs(sums[s][j] - sums[s][i]) * unit < 0.02); ) j++;
      let height = STATES.reduce((total, state) => total + sums[state][i], 0) * unit;
      for (const state of [...STATES].reverse()) {
        const own = sums[state][i] * unit;
        if (own > 0.02) {
          pen.fillStyle = colours[state];
          pen.fillRect(left + i, bottom - height, j - i, height);
        }
        height -= own;
      }
    }
  }

  function text(words, px, py, align, colour = colours.quiet) {
    Object.assign(pen, { fillStyle: colour, textAlign: align, textBaseline: "middle" });
    pen.fillText(words, px, py);
  }

  function drawAxis(bottom) {
    const least = ((to - from) / width) * 110;
    const steps = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800];
    const step = steps.find((s) => s >= least) ?? 3600 * Math.ceil(least / 3600);
    for (let n = Math.ceil(from / step); n * step <= to; n++) {
      const px = Math.round(x(n * step));
      pen.fillStyle = colours.line;
      pen.fillRect(px, CHART_TOP, 1, CHART_HEIGHT + 4);
      pen.fillRect(px, ROWS_TOP - 4, 1, bottom - ROWS_TOP + 4);
      text(clock(n * step), px, ROWS_TOP - 14, px > left + width - 25 ? "right" : "center");
    }
  }

  function drawCounts() {
    const sums = columns(rows);
    let peak = 1;
    for (let i = 0; i < width; i++) peak = Math.max(peak, Math.round(STATES.reduce((n, s) => n + sums[s][i], 0)));
    stack(sums, CHART_TOP + CHART_HEIGHT, CHART_HEIGHT / peak);
    text(peak.toLocaleString("en"), left - 8, CHART_TOP + 2, "right");
    text("at once", left - 8, CHART_TOP + CHART_HEIGHT / 2, "right");
    text("0", left - 8, CHART_TOP + CHART_HEIGHT - 2, "right");
  }

  // Thin rows are too many to draw as shapes. Neighbours share a band, whose colour is their mix of states.
  function drawBands() {
    const each = Math.ceil(2 / rowHeight), height = Math.ceil(rows.length / each);
    const image = new ImageData(width, height), pixels = image.data;
    const tints = STATES.map((state) => colours[state].match(/\w\w/g).map((pair) => parseInt(pair, 16)));
    for (let y = 0; y < height; y++) {
      const band = rows.slice(y * each, (y + 1) * each);
      const [a, b, c, d] = Object.values(columns(band));
      for (let i = 0, at = 4 * y * width; i < width; i++, at += 4) {
        const total = a[i] + b[i] + c[i] + d[i];
        for (let k = 0; k < 3; k++) {
          pixels[at + k] = (a[i] * tints[0][k] + b[i] * tints[1][k] + c[i] * tints[2][k] + d[i] * tints[3][k]) / total;
        }
        pixels[at + 3] = (255 * total) / band.length;
      }
    }
    const sheet = Object.assign(document.createElement("canvas"), { width, height });
    sheet.getContext("2d").putImageData(image, 0, 0);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(sheet, left, ROWS_TOP, width, height * each * rowHeight);
  }

  function drawRows() {
    const gap = rowHeight >= LABELLED ? 3 : rowHeight >= 5 ? 1 : 0, top = (i) => Math.round(ROWS_TOP + i * rowHeight);
    if (gap) rows.forEach((row, i) => stack(columns([row]), top(i + 1) - gap, top(i + 1) - top(i) - gap));
    else drawBands();
    const every = rowHeight >= LABELLED ? 1 : Math.ceil(28 / rowHeight);
    const middle = (i) => ROWS_TOP + (i + 0.5) * rowHeight - gap / 2;
    rows.forEach((row, i) => {
      if (i % every === 0) text(row.id, left - 8, middle(i), "right");
      if (row.lost && row.phases[3] >= from && row.phases[3] <= to) {
        const height = Math.max(3, rowHeight - gap), px = x(row.phases[3]);
        pen.fillStyle = colours.lost;
        pen.fillRect(px, middle(i) - height / 2, 6, height);
        const fits = every === 1 && px + 10 + pen.measureText(row.outcome).width <= left + width + RIGHT;
        if (fits) text(row.outcome, px + 10, middle(i), "left", colours.lost);
      }
    });
    const size = every === 1 ? 5.5 : 3.5;
    rows.forEach((row, i) => {
      for (const [time] of row.failures) mark(time, middle(i), size, [0, -1, 1, 0, 0, 1, -1, 0], "text", "card");
      if (row.notice !== null && rowHeight >= 2) {
        mark(row.notice, middle(i), size, [-1, -0.8, 1, -0.8, 0, 1], "card", "text");
      }
    });
  }

  function mark(time, py, size, corners, fill, outline) {
    if (time < from || time > to) return;
    pen.beginPath();
    for (let i = 0; i < corners.length; i += 2) pen.lineTo(x(time) + corners[i] * size, py + corners[i + 1] * size);
    pen.closePath();
    Object.assign(pen, { fillStyle: colours[fill], strokeStyle: colours[outline] });
    pen.fill();
    pen.stroke();
  }

  function draw() {
    const style = getComputedStyle(canvas), scale = devicePixelRatio;
    const names = [...STATES, "lost", "text", "quiet", "line", "card"];
    colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
    left = Math.min(140, 14 + 7 * rows.reduce((most, row) => Math.max(most, row.id.length), 7));
    width = Math.max(10, canvas.clientWidth - left - RIGHT);
    rowHeight = Math.min(ROW, ROWS_HEIGHT / rows.length);
    const bottom = ROWS_TOP + Math.ceil(rows.length * rowHeight) + 4;
    canvas.style.height = `${bottom}px`;
    Object.assign(canvas, { width: canvas.clientWidth * scale, height: bottom * scale });
    pen.scale(scale, scale);
    pen.font = "11px system-ui, sans-serif";
    drawAxis(bottom);
    drawCounts();
    drawRows();
    drawn = pen.getImageData(0, 0, canvas.width, canvas.height);
    const count = (some) => some.length.toLocaleString("en");
    element("shown").textContent = `${count(rows)} of ${count(data.rows)} shown. Drag a box to zoom; point for details.`;
  }

  function show() {
    const words = element("filter").value.trim().toLowerCase();
    const named = data.rows.filter((row) => [row.id, row.node].some((name) => words && name.toLowerCase() === words));
    const has = (row) => `${row.id} ${row.node} ${row.outcome}`.toLowerCase().includes(words);
    [rows, from, to] = [named.length ? named : data.rows.filter(has), 0, Math.max(data.end, 0.01)];
    draw();
  }

  function describe(row, time) {
    const [requested, starting, allocated, ended] = row.phases;
    const busy = row.load.reduce((sum, [start, stop, share]) => sum + (stop - start) * share, 0);
    const near = row.failures.filter(([at]) => Math.abs(x(at) - x(time)) < 7).slice(0, 3);
    return [
      row.node ? `${row.id} on ${row.node} (${row.spot ? "spot" : "dedicated"})` : row.id,
      `waiting ${clock(starting - requested)}, starting ${clock(allocated - starting)}`,
      `busy ${clock(busy)}, idle ${clock(Math.max(0, ended - allocated - busy))}`,
      `${clock(ended)}: ${row.outcome}`,
      ...near.map(([at, title]) => `${clock(at)}: ${title}`),
    ].join("\n");
  }

  canvas.onpointerdown = (event) => {
    if (event.button) return; // A context menu would take the release, and leave the box stuck to the pointer.
    drag = [event.offsetX, event.offsetY];
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const tip = element("tip"), row = rows[rowAt(event.offsetY)];
    tip.hidden = Boolean(drag) || !row;
    if (drag) {
      pen.putImageData(drawn, 0, 0);
      pen.strokeStyle = colours.text;
      pen.strokeRect(...drag, event.offsetX - drag[0], event.offsetY - drag[1]);
    } else if (row) {
      tip.textContent = describe(row, timeAt(event.offsetX));
      tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 400))}px`;
      tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
    }
  };
  canvas.onpointerup = (event) => {
    if (!drag) return;
    const ordered = (a, b) => [Math.min(a, b), Math.max(a, b)];
    const [start, stop] = ordered(drag[0], event.offsetX).map(timeAt);
    const [top, bottom] = ordered(drag[1], event.offsetY);
    const chosen = rows.slice(Math.max(0, rowAt(top)), Math.max(0, rowAt(bottom) + 1));
    if (bottom - top > 5 && chosen.length) rows = chosen;
    if (x(stop) - x(start) > 5 && stop - start > 0.005) [from, to] = [start, stop];
    drag = null;
    draw();
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onpointerleave = () => (element("tip").hidden = true);
  element("filter").oninput = show;
  element("reset").onclick = () => {
    element("filter").value = "";
    show();
  };
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  show();
})();
