"""The tuned paths behind `fnet.layers`. Private: docs/architecture.md explains how they fit together."""
