"""From decoded images to posed geometry: cropping, the network stages, and what joins them."""
