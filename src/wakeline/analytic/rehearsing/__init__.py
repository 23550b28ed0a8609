"""`wakeline test`: the real engine on a scripted clock."""
