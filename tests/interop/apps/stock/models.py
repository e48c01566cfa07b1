from django.db import models


class Account(models.Model):
    name = models.CharField(max_length=50, primary_key=True)
    balance = models.DecimalField(max_digits=12, decimal_places=2, default=0)
