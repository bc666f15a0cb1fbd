"""The work that grows with B x C. Internal: nothing here knows of margins."""
