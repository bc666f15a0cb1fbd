"""The ops that heads are built from. Internal: nothing here is public, or knows of margins."""
