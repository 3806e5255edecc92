"""Seeded faults: small changes that each break a good backend, to show that the conformance suite catches them.

``c10dplug conform plug-gloo --import c10dplug_faults.seeded.NAME`` judges one. Importing this package changes nothing.
"""
