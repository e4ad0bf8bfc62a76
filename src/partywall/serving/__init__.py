"""What the server does for tenants and for operators, whatever protocol they speak. There is no HTTP here."""
