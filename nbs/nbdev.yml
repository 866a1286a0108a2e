project:
  output-dir: _docs

website:
  title: "diffpost"
  site-url: "/"
  description: "CT denoising with posterior samples and per-pixel uncertainty"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
