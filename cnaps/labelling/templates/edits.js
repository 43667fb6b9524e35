"use strict";

/**
 * What the user has done on a page, as a list of steps that can be undone and redone.
 * A step is {labels: [[path, label or null]]}, or {rename: [from, to]}. Renaming a class to another that
 * exists merges the two, and renaming it to `data.none` deletes it.
 * The steps live in the browser's storage, and leave as a CSV file.
 */
class Edits {
  static PREFIX = "cnaps-labels-";
  static ORDER = "cnaps-order-";

  /** `data.earlier` has [path, label] for each label from before this page. */
  constructor(data) {
    Object.assign(this, { data, key: Edits.PREFIX + data.id, isStored: true });
    this.earlier = new Map(data.earlier);
    // The classes keep the order that the user gave them, and so their keys, from round to round.
    const keyed = this.read(Edits.ORDER + data.pile).classes ?? [];
    this.order = [...new Set([...keyed.filter((name) => data.classes.includes(name)), ...data.classes])];
    this.load();
  }

  read(key) {
    try {
      return JSON.parse(localStorage.getItem(key)) ?? {};
    } catch {
      this.isStored = false;
      return {};
    }
  }

  load() {
    const stored = this.read(this.key);
    this.steps = stored.steps ?? [];
    this.done = stored.done ?? 0;
    this.saved = new Map(stored.saved);
    this.saves = stored.saves ?? 0;
    this.replay();
  }

  replay() {
    this.given = new Map(); // the labels from this page, by path
    this.before = new Map(this.earlier); // the earlier labels, under their classes' present names
    this.renames = [];
    this.classes = [...this.order];
    for (const step of this.steps.slice(0, this.done)) this.apply(step);
  }

  apply({ labels = [], rename }) {
    for (const [path, label] of labels) {
      if (label === null) this.given.delete(path);
      else this.given.set(path, label);
      this.classes.push(...this.namesIn(label).filter((name) => !this.classes.includes(name)));
    }
    if (!rename) return;
    const [from, to] = rename;
    for (const map of [this.given, this.before]) map.forEach((label, path) => label === from && map.set(path, to));
    const stays = to !== this.data.none && !this.classes.includes(to);
    this.classes = this.classes.flatMap((name) => (name !== from ? [name] : stays ? [to] : []));
    this.renames.push(rename);
  }

  /** The classes in a label. It can have several only if the page says how they are `joined`. */
  namesIn(label) {
    if (label == null || label === this.data.none) return [];
    return this.data.joined ? label.split(this.data.joined) : [label];
  }

  /** What a class of the page as it was written is called now. */
  present(name) {
    return this.renames.reduce((now, [from, to]) => (now === from ? to : now), name);
  }

  add(step) {
    this.steps.splice(this.done++, Infinity, step);
    this.apply(step);
    this.store();
  }

  /** Undo a step with -1, or redo one with 1. Returns that step, if there is one. */
  travel(direction) {
    const step = this.steps[this.done + Math.min(direction, 0)];
    if (!step) return undefined;
    this.done += direction;
    this.replay();
    this.store();
    return step;
  }

  /** The labels that the files behind this page don't have. */
  changes() {
    const renamed = [...this.before].filter(([path, label]) => label !== this.earlier.get(path));
    return new Map([...renamed, ...this.given]);
  }

  /** Pairs of a path and its label, or null, that differ from the last saved file. */
  unsaved() {
    const now = this.changes();
    const paths = [...new Set([...now.keys(), ...this.saved.keys()])];
    return paths.filter((path) => now.get(path) !== this.saved.get(path)).map((path) => [path, now.get(path) ?? null]);
  }

  /** Each download has a name of its own, or the browser would rename it. */
  get file() {
    return `${this.data.download}${this.saves > 1 ? `-${this.saves}` : ""}.csv`;
  }

  store() {
    const { steps, done, saves } = this;
    const state = { steps, done, saves, saved: [...this.saved], unsaved: this.unsaved(), page: location.pathname, pile: this.data.pile };
    try {
      localStorage.setItem(this.key, JSON.stringify(state));
      localStorage.setItem(Edits.ORDER + this.data.pile, JSON.stringify({ classes: this.classes }));
      this.isStored = true;
    } catch {
      this.isStored = false;
    }
  }

  /** The other pages of this pile or this file name: each one's key, and its labels that no file here has. */
  others() {
    const keys = this.isStored ? Object.keys(localStorage).filter((key) => key.startsWith(Edits.PREFIX) && key !== this.key) : [];
    const isLacking = ([path, label]) => label !== null && label !== this.earlier.get(path);
    return keys
      .map((key) => ({ key, ...this.read(key) }))
      .filter(({ page, pile }) => page === location.pathname || pile === this.data.pile)
      .map((other) => ({ ...other, labels: [...new Map([...other.saved, ...other.unsaved])].filter(isLacking) }));
  }

  /** A download may fail unseen, so a page's edits stay until a later page was made from them. */
  forgetHeld() {
    for (const { key, labels } of this.others()) if (!labels.length) localStorage.removeItem(key);
  }

  /** Their labels that are to be offered here, and those pages' keys. */
  lacking() {
    const pages = this.others().filter(({ isLeftOut }) => !isLeftOut);
    const labels = [...new Map(pages.flatMap((page) => page.labels))].filter(([path]) => !this.given.has(path));
    return { keys: pages.map(({ key }) => key), labels };
  }

  /** Stop offering them. Their own pages still have them. */
  leaveOut(keys) {
    for (const key of keys) localStorage.setItem(key, JSON.stringify({ ...this.read(key), isLeftOut: true }));
  }

  /** Every change, escaped as in all CSV files that cnaps writes. */
  save() {
    this.saved = this.changes();
    this.saves++;
    this.store();
    const cell = (text) => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
    const rows = [...this.saved].map((row) => row.map(cell).join(",") + "\r\n");
    const escape = (surrogate) => "\\u" + surrogate.charCodeAt(0).toString(16);
    const text = "path,label\r\n" + rows.join("").replace(/\p{Surrogate}/gu, escape);
    return /^[\0-\x7f]*$/.test(text) ? text : "\ufeff" + text;
  }
}
