"""Events in; filtered, rectified event slices and time surfaces out."""
