// Replaces Fuse, the index behind Quarto's search box, which matches a query only as one phrase and ranks all pages alike.
// Here an entry matches if it contains every word. How-to and reference pages rank first, and internal pages last.
window.Fuse = class SearchIndex {
  static WEIGHTS = { exactHeading: 1000, title: 100, manual: 50, section: 20, occurrence: 1, internal: -10000 };
  static MAX_OCCURRENCE_COUNT = 10;
  #entries = [];

  static normalize(text = "") {
    return text.toLowerCase().replaceAll("folder", "directory").trim();
  }

  add(item) {
    const [title, section, text] = [item.title, item.section, item.text].map(SearchIndex.normalize);
    this.#entries.push({ item, title, section, text });
  }

  search(query, { limit }) {
    const phrase = SearchIndex.normalize(query);
    const words = phrase.match(/[\p{L}\p{N}_]+/gu) ?? [];
    return this.#entries
      .filter(entry => words.length && words.every(word => [entry.title, entry.section, entry.text].some(field => field.includes(word))))
      .map(entry => ({ item: entry.item, score: SearchIndex.computeScore(entry, phrase, words) }))
      .sort((first, second) => second.score - first.score)
      // Quarto moves a page's own entry ahead of its sections, so omit it if a section ranks higher
      .filter(({ item }, rank, results) => !results.slice(0, rank).some(higher => higher.item.href.startsWith(`${item.href}#`)))
      .slice(0, limit);
  }

  static computeScore({ item, title, section, text }, phrase, words) {
    const computeMatchedFraction = field => words.filter(word => field.includes(word)).length / words.length;
    const manual = /^(howto|reference)\//.test(item.href);
    const name = phrase.replace(/^diffpost\./, "");
    const features = {
      // `Posterior.region` prefers its own heading, and then that of its class
      exactHeading: manual * (section === name ? 1 : section === name.split(".")[0] ? 0.5 : 0),
      title: computeMatchedFraction(title),
      manual,
      section: computeMatchedFraction(section),
      occurrence: Math.min(SearchIndex.MAX_OCCURRENCE_COUNT, ...words.map(word => text.split(word).length - 1)),
      internal: item.href.startsWith("internals/"),
    };
    return Object.entries(SearchIndex.WEIGHTS).reduce((score, [feature, weight]) => score + weight * features[feature], 0);
  }
};
