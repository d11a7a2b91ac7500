"""Drawing reports: terminal, HTML, Markdown, CSV and charts. Nothing here imports a backend."""
