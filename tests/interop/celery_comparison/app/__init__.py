"""The app that both workers run. Its entry point is `main`."""
