"""`wakeline inspect`: what some data holds, and an analytic to start from."""
