"""URLs and archives as inputs. Each is presented to the readers as a temporary local directory, its mirror."""
