"""The traffic that the monitor was tuned on."""

from benchmarks.probes.tuning import forms, ids, letters, text

ENUMERATION = [*ids.ENUMERATION, *text.ENUMERATION, *forms.ENUMERATION, *letters.ENUMERATION]
ORDINARY = [*ids.ORDINARY, *text.ORDINARY, *forms.ORDINARY, *letters.ORDINARY]
