"""ENVI headers and their conversion to and from `Metadata`. A header can also be the sidecar of another format."""
