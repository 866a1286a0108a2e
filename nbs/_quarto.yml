project:
  type: website
  resources: search.js

format:
  html:
    theme: default  # It loads no web fonts
    css: styles.css
    toc: true
    grid:
      body-width: 900px
    keep-md: false
    code-overflow: scroll  # Wrapped lines would lose their indentation
    include-in-header:
      text: |
        <link rel="icon" href="data:,"> <!-- Prevents a request for a missing favicon -->
        <script src="/search.js" defer></script>
    html-math-method:
      method: katex
      url: /katex/

website:
  page-navigation: true
  navbar:
    search: true
    collapse: false  # Keeps "Start here" visible on a narrow screen
    left:
      - text: Start here
        href: start.ipynb
  sidebar:
    style: docked
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]  # tools/build_site.py writes sidebar.yml
