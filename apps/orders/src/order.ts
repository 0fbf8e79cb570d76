import { IsBoolean, IsInt, IsNotEmpty, IsOptional, IsString, Min } from 'class-validator';

export class Order {
  @IsString()
  @IsNotEmpty()
  id!: string;

  @IsInt()
  @Min(0)
  cents!: number;

  @IsOptional()
  @IsBoolean()
  flagged?: boolean;
}

export interface Invoice {
  orderId: string;
  cents: number;
}
