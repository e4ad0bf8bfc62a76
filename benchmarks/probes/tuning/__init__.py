"""The traffic that the monitor was tuned on."""

from benchmarks.probes.tuning import forms, ids, text

ENUMERATION = [*ids.ENUMERATION, *text.ENUMERATION, *forms.ENUMERATION]
ORDINARY = [*ids.ORDINARY, *text.ORDINARY, *forms.ORDINARY]
