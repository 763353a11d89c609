"""Loop closure and localisation in a saved map: keyframes in, corrected poses out."""
