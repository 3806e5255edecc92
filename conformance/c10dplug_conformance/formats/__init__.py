"""The forms of a report. All are made from the JSON document, so a stored report gives the same as a fresh one."""
