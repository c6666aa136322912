"""Builds the extension for arm64 macOS on Linux, and holds our declarations of Apple's API to outside records of it.

`make apple-link` fetches the packages that this needs, and runs it. Nothing that it builds can be run here.
"""
