"""The page's first tab: from a form to a command that has been checked and planned."""
