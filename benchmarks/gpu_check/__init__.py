"""`make gpu-check`: are the fused heads right and fast on this GPU?"""
